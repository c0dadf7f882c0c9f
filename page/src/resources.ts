/** What a kernel takes of the chip, and how that has changed. */

import { element, find, span } from "./dom";
import type { Kernel } from "./protocol";

const FIGURES: Record<string, [label: string, unit: string, meaning: string]> = {
  registers: ["Registers", "", "32-bit registers for each thread"],
  scalar_registers: ["SGPRs", "", "Scalar registers for each wave"],
  spill_stores: ["Spill stores", "B", "Bytes that each thread's code stores for want of registers"],
  spill_loads: ["Spill loads", "B", "Bytes that each thread's code loads back"],
  stack: ["Stack", "B", "Local memory for each thread"],
  shared: ["Shared", "B", "Shared memory for each block, static and dynamic"],
  constant: ["Constant", "B", "The module's constant memory, without the parameters"],
  global_memory: ["Global", "B", "The module's variables in global memory"],
  occupancy: ["Occupancy", "%", "The share of a multiprocessor's warps that can be resident"],
};

export function showResources(kernels: Kernel[]): void {
  const sections = kernels.flatMap((kernel) => [
    kernels.length > 1 ? element("h3", {}, kernel.name) : "",
    element(
      "div",
      { className: "figures" },
      ...Object.keys(FIGURES).map((name) => figure(kernel, name)),
    ),
    element(
      "p",
      {},
      kernel.occupancy && `With ${kernel.threads} threads a block: ${kernel.occupancy}.`,
    ),
  ]);
  find("#resources .body").replaceChildren(...sections);
}

function figure(kernel: Kernel, name: string): HTMLElement | string {
  const [label, unit, title] = FIGURES[name];
  const [value, change] = [kernel.figures[name], kernel.changes[name] ?? 0];
  if (value === null) return "";
  const verdict = change > 0 === (name === "occupancy") ? "better" : "worse";
  const signed = `${change > 0 ? "+" : "−"}${Math.abs(change).toLocaleString("en")}`;
  const tone = !value ? "nothing" : name.startsWith("spill") ? "worse" : "";
  return element(
    "div",
    { className: `figure ${name}`, title },
    span("label", label),
    span(`value ${tone}`, value.toLocaleString("en"), span("unit", unit)),
    span(`change ${verdict}`, change !== 0 && signed),
  );
}
