/** Where and when the blocks of a traced run were on the chip: a row for each multiprocessor. */

import { duration, element } from "./dom";
import type { Trace } from "./protocol";

const WIDTH = 1200;
const ROW_HEIGHT = 3;

export function timeline({ launches, multiprocessors, blocks }: Trace): HTMLElement {
  const title = "A row for each multiprocessor; time runs to the right";
  const canvas = element("canvas", { width: WIDTH, height: multiprocessors * ROW_HEIGHT, title });
  const pen = canvas.getContext("2d")!;
  const scale = WIDTH / blocks.reduce((latest, [, , end]) => Math.max(latest, end), 1);
  pen.fillStyle = "#6c7cf590";
  for (const [row, start, end] of blocks) {
    pen.fillRect(
      start * scale,
      row * ROW_HEIGHT,
      Math.max((end - start) * scale - 2, 1),
      ROW_HEIGHT,
    );
  }
  const lines = launches.map((launch) => {
    const facts = [
      `${launch.blocks.toLocaleString("en")} blocks in ${launch.waves.toFixed(2)} waves`,
      `tail ${duration(launch.tail)}`,
      `idle ${Math.round(100 * launch.idle_share)}%`,
    ];
    return element("p", { title: launch.name }, facts.join(" · "));
  });
  return element("div", { className: "timeline" }, ...lines, canvas);
}
