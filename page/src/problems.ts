/** The list of errors and warnings. */

import { element, find, span } from "./dom";
import type { Editor } from "./editor";
import type { Diagnostic } from "./protocol";

type Step = "compile" | "assemble" | "list";

export class Problems {
  private steps = new Map<Step, { revision: number; diagnostics: Diagnostic[] }>();

  constructor(private editor: Editor) {}

  clear(): void {
    this.steps.clear();
    this.show();
  }

  set(step: Step, revision: number, diagnostics: Diagnostic[]): void {
    this.steps.set(step, { revision, diagnostics });
    this.show();
  }

  show(): void {
    const all = [...this.steps.values()].flatMap(({ revision, diagnostics }) =>
      diagnostics.map((each) => ({ each, now: () => this.moved(each, revision) })),
    );
    const current = all.map(({ now }) => now());
    this.editor.underline(current.filter((each) => each.line && !each.file));
    const items = all.map(({ now }) => this.item(now));
    find("#problems ul").replaceChildren(...items);
    const count = current.filter((each) => each.severity !== "info").length;
    find("#problem-count").textContent = String(count || "");
  }

  private moved(diagnostic: Diagnostic, revision: number): Diagnostic {
    const now = diagnostic.file ? undefined : this.editor.linesNow(revision, diagnostic.line);
    return { ...diagnostic, line: now?.[0] ?? diagnostic.line };
  }

  private item(now: () => Diagnostic): HTMLElement {
    const { severity, message, file, line, detail } = now();
    const place = line > 0 && (file ? `${file.replace(/.*\//, "")}:${line}` : `line ${line}`);
    const onclick = () => line && !file && this.editor.goTo(now());
    const query = new URLSearchParams({ q: `CUDA ${message}` });
    const link = { href: `https://duckduckgo.com/?${query}`, target: "_blank", rel: "noreferrer" };
    return element(
      "li",
      { className: severity },
      element(
        "button",
        { onclick, title: file },
        span("severity", severity),
        span("place", place),
        span("message", message, detail && span("detail", detail)),
      ),
      severity !== "info" && element("a", link, "Search the web"),
    );
  }
}
