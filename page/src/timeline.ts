/** Where and when the blocks of a traced run were on the chip: a row for each multiprocessor. */

import { duration, element } from "./dom";
import type { Detail, Trace } from "./protocol";

const WIDTH = 1200;
const ROW_HEIGHT = 3;
const ROLE_HEIGHT = 16;

export function timeline({ launches, multiprocessors, blocks, detail }: Trace): HTMLElement {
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
  const opened = detail ? inPopover(roles(detail)) : [];
  return element("div", { className: "timeline" }, ...opened, ...lines, canvas);
}

/** The panel is too small for the detail, so a button opens it. */
function inPopover(parts: HTMLElement[]): HTMLElement[] {
  const popover = element("div", { popover: "auto" }, ...parts);
  return [element("button", { popoverTargetElement: popover }, "Loops and waits"), popover];
}

/** A row for each role of a few blocks, which says what lies under the pointer, and the summary. */
function roles({ summary, rows, activities, boxes }: Detail): HTMLElement[] {
  const height = rows.length * ROLE_HEIGHT;
  const canvas = element("canvas", { className: "roles", width: WIDTH, height });
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d")!;
  const last = boxes.reduce((latest, [, , , end]) => Math.max(latest, end), 1);
  const top = (row: number, share: number) => (row + 0.9 * (1 - share)) * ROLE_HEIGHT;
  for (const [row, activity, start, end, bottom, share] of boxes) {
    pen.fillStyle = activities[activity][1];
    const [left, width] = [start, end - start].map((time) => (time * WIDTH) / last);
    pen.fillRect(left, top(row, bottom + share), width, 0.9 * share * ROLE_HEIGHT);
  }
  const idle = "Point at a row to see what that role did.";
  const caption = element("p", { className: "pointed" }, idle);
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const [time, at] = [(offsetX / canvas.clientWidth) * last, Math.floor(offsetY / ROLE_HEIGHT)];
    const parts = boxes
      .filter(([row, , start, end]) => row === at && start <= time && time < end)
      .sort((a, b) => b[5] - a[5])
      .map(([, activity, , , , share]) => `${Math.round(100 * share)}% ${activities[activity][0]}`);
    caption.textContent = [rows[at], ...parts].join(" · ");
  };
  return [canvas, caption, element("pre", {}, summary)];
}
