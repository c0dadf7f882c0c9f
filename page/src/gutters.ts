/** The columns beside a listing: addresses, live registers, control fields and jump arrows. */

import type { Extension } from "@codemirror/state";
import { gutter, GutterMarker } from "@codemirror/view";
import { repainted } from "./code";
import { shape, span } from "./dom";
import type { Control, Listing, Row } from "./protocol";

const MOST_LANES = 6;
const LANE_WIDTH = 6;
const ARROW_WIDTH = 8;
const ROW_HEIGHT = 20;

export interface Jump {
  from: number;
  to: number;
  /** 0 is nearest to the code. */
  lane: number;
}

/** Short jumps take the inner lanes, and jumps to one label in one direction share a lane. */
export function arrange(jumps: Listing["jumps"], rows: number): Jump[] {
  const lanes = Array.from({ length: MOST_LANES }, () => new Int32Array(rows));
  const byLength = jumps.toSorted((a, b) => Math.abs(a[0] - a[1]) - Math.abs(b[0] - b[1]));
  return byLength.map(([from, to]) => {
    const owner = from < to ? to + 1 : -to - 1;
    const stretches = lanes.map((lane) =>
      lane.subarray(Math.min(from, to), Math.max(from, to) + 1),
    );
    const free = stretches.findIndex((cells) => cells.every((cell) => !cell || cell === owner));
    const lane = free < 0 ? MOST_LANES - 1 : free;
    stretches[lane].fill(owner);
    return { from, to, lane };
  });
}

export function arrowsWidth(jumps: Jump[]): number {
  const lanes = jumps.reduce((most, jump) => Math.max(most, jump.lane + 1), 0);
  return lanes && lanes * LANE_WIDTH + ARROW_WIDTH;
}

/** Markers that have the same key look the same, so the editor keeps them when it repaints. */
class Cell extends GutterMarker {
  constructor(
    private key: string,
    readonly toDOM: () => Node,
  ) {
    super();
  }

  eq(other: Cell): boolean {
    return this.key === other.key;
  }
}

export interface Shown {
  listing?: Listing;
  jumps: Jump[];
  width: number;
  hovered: number;
}

export function gutters(shown: Shown): Extension {
  const column = (name: string, cell: (row: Row, index: number) => Cell | null) =>
    gutter({
      class: `gutter-${name}`,
      lineMarkerChange: repainted,
      lineMarker(view, block) {
        const index = view.state.doc.lineAt(block.from).number - 1;
        const row = shown.listing?.rows[index];
        return row ? cell(row, index) : null;
      },
    });
  return [
    column("address", ({ address }) => text(address?.toString(16).padStart(4, "0"))),
    column("control", ({ control }) => text(control && briefly(control))),
    column("live", ({ live }) => (live ? liveBar(live, shown.listing!.peak) : null)),
    column("jumps", (_, index) => arrows(shown, index)),
  ];
}

function text(words?: string): Cell | null {
  return words ? new Cell(words, () => document.createTextNode(words)) : null;
}

function briefly(control: Control): string {
  const barrier = (letter: string, number: number | null) =>
    number === null ? "··" : letter + number;
  const stall = String(control.stall).padStart(2) + (control.yields ? "y" : " ");
  const sets = `${barrier("w", control.write_barrier)} ${barrier("r", control.read_barrier)}`;
  return `${stall} ${sets} ${control.waits_for.join("") || "·"}`;
}

function liveBar(live: number, peak: number): Cell {
  return new Cell(`${live}/${peak}`, () => {
    const bar = span(live === peak ? "live peak" : "live", String(live));
    bar.style.setProperty("--share", `${(100 * live) / peak}%`);
    bar.title = `${live} live registers${live === peak ? ", the peak" : ""}`;
    return bar;
  });
}

/** The pieces of the arrows that cross one row. */
function arrows({ jumps, width, hovered }: Shown, row: number): Cell | null {
  const middle = ROW_HEIGHT / 2;
  const pieces = new Map<string, string>();
  for (const { from, to, lane } of jumps) {
    if (row < Math.min(from, to) || row > Math.max(from, to)) continue;
    const x = width - ARROW_WIDTH - lane * LANE_WIDTH - 2;
    const [edge, turn] = row === Math.min(from, to) ? [ROW_HEIGHT, 4] : [0, -4];
    let path = `M${x} 0V${ROW_HEIGHT}`;
    if (row === from || row === to) {
      path = `M${x} ${edge}V${middle + turn}Q${x} ${middle} ${x + 4} ${middle}H${width - 1}`;
      if (row === to) path += "m-4 -3l4 3l-4 3";
    }
    const lit = hovered === from || hovered === to ? " lit" : "";
    if (lit || !pieces.has(path)) pieces.set(path, (to > from ? "forward" : "backward") + lit);
  }
  if (!pieces.size) return null;
  return new Cell([...pieces].join(), () => {
    const drawing = shape("svg", { width, height: ROW_HEIGHT });
    drawing.append(...[...pieces].map(([d, style]) => shape("path", { d, class: style })));
    return drawing;
  });
}
