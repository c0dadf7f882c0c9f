/** The card that explains an instruction. */

import { element, span } from "./dom";
import type { Control, Listing, Row } from "./protocol";

export function helpCard(row: Row, listing: Listing, lineNow: (line: number) => number) {
  const frames = row.frames?.map(([file, line]) =>
    file ? `${file}:${line}` : `your line ${lineNow(line)}`,
  );
  const facts = {
    ...(row.control && controlFacts(row.control)),
    Writes: registers(row.writes),
    Reads: registers(row.reads),
    Live: row.live && `${row.live} registers, of ${listing.peak} at the peak`,
    From: frames?.join("\ninlined at "),
  };
  const items = Object.entries(facts).flatMap(([name, fact]) =>
    fact ? [element("dt", {}, name), element("dd", {}, fact)] : [],
  );
  return element(
    "div",
    { className: "help" },
    span("syntax-opcode", row.opcode),
    element("p", {}, listing.help[row.opcode ?? ""]),
    element("dl", {}, ...items),
  );
}

function controlFacts(control: Control): Record<string, string | false> {
  const { stall, write_barrier: written, read_barrier: read, waits_for: awaited } = control;
  const sets = [
    written !== null && `barrier ${written} until its result is written`,
    read !== null && `barrier ${read} until its operands are read`,
  ];
  return {
    Stall: `${stall} ${stall === 1 ? "cycle" : "cycles"} before this warp issues again`,
    Yield: control.yields ? "yes, another warp may go next" : "no, this warp prefers to go on",
    Holds: sets.filter(Boolean).join("\n"),
    "Waits for": awaited.length > 0 && `barrier ${awaited.join(", ")}`,
  };
}

function registers(names: string[] = []): string {
  const distinct = [...new Set(names)];
  return distinct.length > 12
    ? `${distinct.slice(0, 3).join(" ")} … ${distinct.at(-1)} (${distinct.length})`
    : distinct.join(" ");
}
