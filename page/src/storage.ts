/** What outlives a reload. A tab's own copy comes first, so two tabs do not undo each other. */

import { notify } from "./dom";

const PREFIX = "warploom-pad/1/";

export function load<Value extends object>(key: string, defaults: Value): Value {
  try {
    const text = sessionStorage.getItem(PREFIX + key) ?? localStorage.getItem(PREFIX + key);
    return { ...defaults, ...JSON.parse(text ?? "{}") };
  } catch {
    return { ...defaults };
  }
}

/** Whether it could be kept. */
export function keep(key: string, value: object): boolean {
  try {
    const text = JSON.stringify(value);
    sessionStorage.setItem(PREFIX + key, text);
    localStorage.setItem(PREFIX + key, text);
    return true;
  } catch {
    notify("The browser has no room for this draft, so a reload would lose it.");
    return false;
  }
}

export const settings = load("settings", {
  automatic: true,
  curves: true,
  clean: true,
  flow: true,
  control: false,
  both: true,
  against: "previous",
  theme: "",
  stages: ["ptx", "sass"],
  sizes: {} as Record<string, number>,
});

export function keepSettings(): void {
  keep("settings", settings);
}
