/** The launch form, the Run button and what a run measured. */

import { choices, duration, element, find, span } from "./dom";
import type { Argument, Connection, Kernel, Replies } from "./protocol";
import { keep, load } from "./storage";
import { timeline } from "./timeline";

interface Launch {
  grid: string;
  block: string;
  shared: string;
  arguments: Argument[];
}

export class RunPanel {
  private form = find("#launch");
  private button = find<HTMLButtonElement>("#run-button");
  private result = find("#run-result");
  private launch: Launch = { grid: "", block: "", shared: "", arguments: [] };
  private detail = element("input", { type: "checkbox" });
  private offer = element("label", { className: "detail" }, this.detail, "Trace loops and waits");
  private key = "";
  private lastMedian = 0;

  constructor(
    private hello: Replies["hello"],
    private connection: Connection,
    private reshaped: () => void,
  ) {
    this.button.onclick = () => this.run();
    connection.on("gpu", ({ name, reason }) => {
      this.button.disabled = !name;
      this.button.title = name
        ? "Time the kernel (Ctrl+Shift+Enter)"
        : `Run needs a GPU: ${reason}`;
      find("#gpu").textContent = name ?? "No GPU";
    });
    connection.on("ran", (outcome) => this.report(outcome));
    connection.on("not run", ({ message, hint }) => {
      this.result.replaceChildren(
        element("p", { className: "worse" }, message),
        element("p", {}, hint),
      );
    });
  }

  /** What the occupancy is worked out for. Where the form says nothing, the server chooses. */
  get block(): { threads?: number; shared_bytes: number } {
    const sizes = this.launch.block
      .match(/[1-9]\d{0,3}/g)
      ?.slice(0, 3)
      .map(Number);
    const threads = sizes?.reduce((product, size) => Math.min(product * size, 2 ** 20));
    return { threads, shared_bytes: Number(this.launch.shared.match(/\d{1,9}/) ?? 0) };
  }

  /** What was typed for a kernel is kept for as long as its parameters stay the same. */
  describe(kernel: Kernel | undefined, hasOwnLaunch: boolean, isTraced = false): void {
    this.offer.hidden = !isTraced;
    const key = kernel?.is_kernel ? `launch ${kernel.symbol} ${kernel.arguments.length}` : "";
    if (key === this.key) return;
    const before = JSON.stringify(this.block);
    [this.key, this.lastMedian] = [key, 0];
    const fresh = { grid: "", block: "", shared: "", arguments: kernel?.arguments ?? [] };
    this.launch = hasOwnLaunch ? fresh : load(key, fresh);
    this.result.replaceChildren();
    const own = element("p", {}, "It runs on the arrays that its inputs function makes.");
    const others = key ? [own, this.offer] : [];
    this.form.replaceChildren(...(key && !hasOwnLaunch ? this.fields(kernel!) : others));
    if (JSON.stringify(this.block) !== before) this.reshaped();
  }

  /** So that the kernel has the same form when its SASS is edited. */
  remember(): void {
    keep(this.key, this.launch);
  }

  run(): void {
    if (this.button.disabled) return;
    const typed = (name: string) => {
      const input = this.form.querySelector<HTMLInputElement>(`[name=${name}]`);
      return input?.value || input?.placeholder;
    };
    this.result.replaceChildren(element("p", {}, "Running…"));
    this.connection.send("run", {
      ...this.launch,
      ...this.block,
      grid: typed("grid"),
      block: typed("block"),
      detail: this.detail.checked,
    });
  }

  private fields(kernel: Kernel): HTMLElement[] {
    const size = (label: string, name: "grid" | "block" | "shared", placeholder: string) => {
      const input = this.bound(element("input", { name, placeholder }), this.launch, name);
      if (name !== "grid") input.addEventListener("input", this.reshaped);
      return element("label", {}, label, input);
    };
    const rows = this.launch.arguments.flatMap((argument, place) => {
      const known = kernel.arguments[place].name;
      const name = known.startsWith("param_") ? argument.name : (argument.name = known);
      const fills = [
        new Option("scalar", ""),
        ...this.hello.fills.map((fill) => new Option(`buffer, ${fill}`, fill)),
      ];
      const title = "A scalar's value, or how many elements a buffer has";
      return [
        element("code", {}, name),
        this.bound(element("select", { ariaLabel: `Kind of ${name}` }, ...fills), argument, "fill"),
        this.bound(
          element("select", { ariaLabel: `Type of ${name}` }, ...choices(this.hello.dtypes)),
          argument,
          "dtype",
        ),
        this.bound(
          element("input", { ariaLabel: `Value or length of ${name}`, title }),
          argument,
          "value",
        ),
      ];
    });
    const sizes = [
      size("Grid", "grid", "4"),
      size("Block", "block", String(kernel.threads)),
      size("Shared", "shared", "0"),
    ];
    return [
      element("div", { className: "sizes" }, ...sizes),
      element("div", { className: "arguments" }, ...rows),
    ];
  }

  private bound<Key extends string, Field extends HTMLInputElement | HTMLSelectElement>(
    field: Field,
    owner: Record<Key, string>,
    key: Key,
  ): Field {
    field.value = owner[key];
    field.oninput = () => {
      owner[key] = field.value;
      this.remember();
    };
    return field;
  }

  private report({ timing, outputs, trace, original, differences }: Replies["ran"]): void {
    const [median, low, high] = timing;
    if (original) this.lastMedian = original[0];
    const change = this.lastMedian && Math.round(100 * (median / this.lastMedian - 1));
    this.lastMedian = median;
    const signed = `${change > 0 ? "+" : "−"}${Math.abs(change)}%`;
    const values = Object.entries(outputs).map(([name, head]) =>
      element("code", {}, `${name} = ${head.join(", ")} …`),
    );
    this.result.replaceChildren(
      element(
        "p",
        {},
        span("value", duration(median)),
        span(`change ${change > 0 ? "worse" : "better"}`, change !== 0 && signed),
        `median, from ${duration(low)} to ${duration(high)}`,
      ),
      original ? comparison(original[0], differences) : "",
      trace ? timeline(trace) : "",
      ...values,
    );
  }
}

function comparison(seconds: number, differences: Record<string, number>): HTMLElement {
  const counts = Object.entries(differences).map(([name, count]) => `${count} of ${name}`);
  const verdict = counts.length
    ? span("worse", `Elements differ: ${counts.join(", ")}.`)
    : span("better", "The results are the same, bit for bit.");
  return element("p", {}, `The original takes ${duration(seconds)}. `, verdict);
}
