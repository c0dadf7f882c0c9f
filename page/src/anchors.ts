/** Where the lines of each compiled source have moved to, as the user goes on typing. */

import { type ChangeDesc, MapMode, type Text } from "@codemirror/state";

export class Anchors {
  /** For each revision, the positions of the first and last place that each line has now. */
  private revisions = new Map<number, Map<number, [number, number]>>();

  record(revision: number, text: Text): void {
    const lines = new Map<number, [number, number]>();
    let start = 0;
    for (const line of text.iterLines()) {
      const indented = start + line.length - line.trimStart().length;
      lines.set(lines.size + 1, [indented, indented]);
      start += line.length + 1;
    }
    this.revisions.set(revision, lines);
  }

  follow(changes: ChangeDesc): void {
    for (const lines of this.revisions.values()) {
      for (const [line, [first, last]] of lines) {
        const start = changes.mapPos(first, 1, MapMode.TrackDel);
        if (start === null) lines.delete(line);
        else lines.set(line, [start, changes.mapPos(last, 1)]);
      }
    }
  }

  /** `revision` differs from `build` only in layout, and `moves` says which line became which. */
  adopt(build: number, revision: number, moves: Record<number, [number, number]>): void {
    const newer = this.revisions.get(revision);
    if (!newer) return;
    const lines = new Map<number, [number, number]>();
    for (const [line, [first, last]] of Object.entries(moves)) {
      const [from, to] = [newer.get(first), newer.get(last)];
      if (from && to) lines.set(Number(line), [from[0], to[0]]);
    }
    this.revisions.set(build, lines);
  }

  /** The first and last line of `text` that a compiled line is on now. */
  lines(revision: number, line: number, text: Text): [number, number] | undefined {
    const places = this.revisions.get(revision)?.get(line);
    return places && [text.lineAt(places[0]).number, text.lineAt(places[1]).number];
  }

  keepOnly(wanted: (revision: number) => boolean): void {
    for (const revision of this.revisions.keys()) {
      if (!wanted(revision)) this.revisions.delete(revision);
    }
  }
}
