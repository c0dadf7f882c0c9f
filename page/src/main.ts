/** The pad: edits go to the server, and its answers go to the panes. */

import type { ViewUpdate } from "@codemirror/view";
import { onHover } from "./code";
import { duration, find } from "./dom";
import { BLANK } from "./drafts";
import { Editor } from "./editor";
import { startHandles, startSwitches, startTheme, type Switch } from "./layout";
import { Links } from "./links";
import { NamedSource } from "./named";
import { notify, withdraw } from "./notices";
import { OptionsForm } from "./options";
import { Pane } from "./pane";
import { Picker, type Entry } from "./picker";
import { Problems } from "./problems";
import { Connection, type Replies } from "./protocol";
import { showResources } from "./resources";
import { RunPanel } from "./run";
import { Sources } from "./sources";
import { keepSettings, settings } from "./storage";
import { send, startTransfers } from "./transfers";

const PAUSE_MILLISECONDS = 250;

class Pad {
  private editor = new Editor(find("#own"), (update) => this.onEditor(update));
  private named = new NamedSource((update) => this.onEditor(update), {
    switched: () => this.compile(true),
    chose: (file) => send(this.connection, "open named", file),
  });
  private panes = [0, 1].map((index) => this.makePane(index));
  private links = new Links(
    () => (this.named.isShown ? this.named.viewer : this.editor),
    this.panes,
  );
  private problems = new Problems(this.editor);
  private picker = new Picker(() => this.onPicked());
  private against = find<HTMLSelectElement>("#against");
  private options: OptionsForm;
  private sources: Sources;
  private runPanel: RunPanel;
  private stages = ["ptx", "sass"];
  private timer = 0;
  /** Each request to compile has a number: the last one sent, and the first for this source. */
  private revision = 0;
  private firstRevision = 0;
  private requests = new Map<number, object>();
  private lastWishes = {};
  private lastBuilt?: Replies["built"];
  private explained?: Replies["explained"];
  private assemblyFailed = false;

  constructor(
    hello: Replies["hello"],
    private connection: Connection,
  ) {
    this.options = new OptionsForm(hello, () => this.onOptions());
    this.runPanel = new RunPanel(hello, connection, () => this.show());
    this.sources = new Sources(hello, this.editor, connection, {
      opened: () => this.onOpened(),
      binaryChanged: () => this.compile(true),
      optionsChanged: () => {
        this.options.fill(this.sources.draft.language, this.sources.draft.options);
        this.compileAfterPause();
      },
    });
    this.listen();
    this.wireControls();
    startTransfers(connection);
  }

  private makePane(index: number): Pane {
    const root = find(`#listing-${index}`);
    root.append(find<HTMLTemplateElement>("#pane").content.cloneNode(true));
    const chose = (stage: string) => {
      settings.stages[index] = stage;
      keepSettings();
      pane.setState("busy");
      this.show();
    };
    const pane: Pane = new Pane(root, {
      chose,
      stepped: (stage) => {
        this.against.value = "pass";
        chose(stage);
      },
      traced: (row, register) => {
        if (settings.flow) this.connection.send("relatives", { stage: pane.stage, row, register });
      },
      pointed: (row, follow) => this.links.pointAtRow(pane, row, follow),
      edit: () => this.connection.send("edit"),
      download: (what) => {
        const request =
          what === "cubin" && this.sources.draft.language === "sass" && this.request();
        this.connection.send("download", { ...request, what, stem: this.sources.stem });
      },
      moved: () => this.links?.redraw(),
      lighting: (row) => this.links.lighting(pane, row),
      lineNow: (line) => this.links.lineNow(pane, line),
    });
    return pane;
  }

  private listen(): void {
    const { connection } = this;
    const showing = (stage: string) => this.panes.filter((pane) => pane.stage === stage);
    connection.on("built", (reply) => reply.revision >= this.firstRevision && this.onBuilt(reply));
    connection.on("moved", ({ build, revision, moves }) => {
      this.editor.anchors.adopt(build, revision, moves);
      this.links.relink();
      this.problems.show();
      this.showRemarks();
      if (revision === this.revision) this.showOutcome(" · no change to compile");
    });
    connection.on("explained", (reply) => {
      if (reply.build < this.firstRevision) return;
      this.explained = reply;
      this.showRemarks();
      this.show(true);
    });
    connection.on("named", ({ text }) => {
      this.sources.draft.named = { ...this.sources.draft.named, [this.named.name]: text };
      this.sources.remember();
      this.compile(true);
    });
    connection.on("listing", (listing) => {
      for (const pane of listing.build >= this.firstRevision ? showing(listing.stage) : []) {
        pane.show(listing);
        if (this.named.isShown) this.named.reveal(listing);
        if (!this.lastBuilt?.succeeded) pane.setState("failed");
      }
      this.links.relink();
    });
    connection.on("no listing", ({ stage, message }) => {
      for (const pane of showing(stage)) pane.setState("failed");
      const error = {
        severity: "error",
        message,
        file: "",
        line: 0,
        column: 0,
        detail: "",
      } as const;
      if (message) this.problems.set("list", 0, [error]);
    });
    connection.on(
      "resources",
      (reply) => reply.build >= this.firstRevision && this.onResources(reply),
    );
    connection.on("relatives", (reply) =>
      showing(reply.stage).forEach((pane) => pane.relate(reply)),
    );
    connection.on("editable", ({ build, name, kernel, text, cubin, place }) => {
      if (build < this.firstRevision) return;
      const origin = (this.sources.draft.language === "python" && this.requests.get(build)) || {};
      this.runPanel.remember();
      const draft = { ...BLANK, title: `${name}.sass`, language: "sass", kernel } as const;
      this.sources.create(draft, {
        original: text,
        cubin,
        origin,
        container: place && this.sources.container(place),
      });
    });
    connection.on("gpu", ({ target = "" }) => {
      const { draft } = this.sources;
      if (this.options.prefer(target) && draft && !draft.options.target) this.onOpened();
    });
    connection.on("refused", ({ message }) => notify("request", message));
    connection.on("closed", () => {
      this.setStatus("failed", "");
      for (const part of document.querySelectorAll<HTMLElement>(".pane[data-state=busy]")) {
        part.dataset.state = "failed";
      }
    });
  }

  private wireControls(): void {
    startSwitches((name) => this.onSwitch(name));
    for (const { view } of [this.editor, this.named.viewer]) {
      onHover(view, (line) => this.links.pointAtLine(line));
      view.scrollDOM.addEventListener("scroll", this.links.redraw);
    }
    find("#write-back").onclick = () => {
      const container = { ...this.sources.base.container, language: "cubin" };
      const sent = this.connection.send("write back", { ...this.request(), container });
      if (!sent) notify("request", "It could not be sent. Use: warploom disasm --write-back");
    };
    new ResizeObserver(this.links.redraw).observe(find("#panes"));
    find("#compile").onclick = () => this.compile(true);
    find("#pin").onclick = () => {
      this.connection.send("pin");
      find<HTMLOptionElement>("[value=pinned]").disabled = false;
      this.against.value = "pinned";
      this.show();
    };
    this.against.onchange = () => {
      if (!["pinned", "pass"].includes(this.against.value)) settings.against = this.against.value;
      keepSettings();
      this.show();
    };
    window.addEventListener("keydown", (event) => this.onKey(event), true);
  }

  /** Python and binaries are read one kernel at a time. Other sources are compiled whole. */
  private get takesOneKernel(): boolean {
    return ["python", "cubin"].includes(this.sources.draft.language);
  }

  private onPicked(): void {
    this.sources.draft.kernel = this.picker.value;
    this.sources.remember();
    if (this.takesOneKernel) this.compile();
    else this.show();
  }

  private showRemarks(): void {
    const { build = 0, remarks = [] } = this.explained ?? {};
    this.editor.remark(build, settings.remarks ? remarks : []);
  }

  private onKey(event: KeyboardEvent): void {
    const modifiers = [event.ctrlKey || event.metaKey, event.altKey, event.shiftKey];
    const held = ["Ctrl+", "Alt+", "Shift+"].filter((_, index) => modifiers[index]).join("");
    const key = event.altKey ? event.code.replace(/^(Key|Digit)/, "") : event.key;
    const actions: Record<string, () => void> = {
      "ctrl+s": () => this.sources.save(),
      "ctrl+enter": () => this.compile(true),
      "ctrl+shift+enter": () => this.runPanel.run(),
      "alt+1": () => (this.named.isShown ? this.named.viewer : this.editor).view.focus(),
      "alt+2": () => this.panes[0].view.focus(),
      "alt+3": () => this.panes[1].view.focus(),
      "alt+p": () => find("#pin").click(),
      f8: () => document.querySelector<HTMLElement>("#problems li button")?.click(),
    };
    const action = actions[(held + key).toLowerCase()];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }

  private onSwitch(name: Switch): void {
    if (name === "automatic" && settings.automatic) this.compile();
    if (name === "clean" || name === "both") this.show();
    if (name === "remarks") this.showRemarks();
    if (name === "flow") this.panes.forEach((pane) => pane.untrace());
    this.links.relink();
  }

  private onEditor(update: ViewUpdate): void {
    if (update.geometryChanged) this.links.redraw();
    if (update.docChanged) {
      if (update.view.hasFocus) this.named.wanted = false;
      this.sources.remember();
      this.links.relink();
      this.compileAfterPause();
    } else if (update.transactions.some((each) => each.isUserEvent("select"))) {
      const { number } = update.state.doc.lineAt(update.state.selection.main.head);
      const clicked = update.transactions.some((each) => each.isUserEvent("select.pointer"));
      queueMicrotask(() => this.links.pointAtLine(number, clicked));
    }
  }

  private onOptions(): void {
    this.sources.draft.options = this.options.values;
    this.sources.remember();
    this.compileAfterPause();
  }

  private onOpened(): void {
    const { language, options } = this.sources.draft;
    document.body.dataset.language = language;
    this.options.fill(language, options);
    this.connection.send("forget");
    this.firstRevision = this.revision + 1;
    this.lastBuilt = this.explained = undefined;
    this.showRemarks();
    this.picker.fill([]);
    this.named.reset(language === "cubin");
    this.against.value = settings.against;
    find<HTMLOptionElement>("[value=pinned]").disabled = true;
    for (const pane of this.panes) pane.show(undefined);
    this.problems.clear();
    showResources([]);
    this.runPanel.describe(undefined, false);
    this.links.relink();
    this.show();
    this.compile();
  }

  private compileAfterPause(): void {
    clearTimeout(this.timer);
    if (settings.automatic) this.timer = setTimeout(() => this.compile(), PAUSE_MILLISECONDS);
    else this.setStatus("edited", "Edited · Ctrl+Enter compiles");
  }

  private compile(force = false): void {
    clearTimeout(this.timer);
    const revision = ++this.revision;
    const inUse = [
      this.lastBuilt?.revision,
      this.explained?.build,
      ...this.panes.map((pane) => pane.listing?.build),
    ];
    const isWanted = (each: number) => each > revision - 8 || inUse.includes(each);
    this.editor.anchors.keepOnly(isWanted);
    this.editor.anchors.record(revision, this.editor.view.state.doc);
    this.requests = new Map([...this.requests].filter(([each]) => isWanted(each)));
    this.requests.set(revision, this.request());
    const sent = this.connection.send("compile", { ...this.request(), revision, force });
    const isCompiled = this.sources.draft.language === "cubin";
    if (sent && isCompiled) this.panes.forEach((pane) => pane.setState("busy"));
    if (sent) this.setStatus("busy", isCompiled ? "Reading…" : "Compiling…");
    else this.setStatus("failed", "Too large to compile");
  }

  private request(): object {
    const { draft, base, isFile } = this.sources;
    return {
      ...this.options.request(),
      cubin: base.cubin,
      is_file: isFile,
      language: draft.language,
      source: draft.language === "cubin" ? "" : this.editor.text,
      kernel: this.takesOneKernel ? draft.kernel : "",
      located: draft.named,
      as_source: draft.language === "ptx" && this.named.wanted === false,
      origin: base.origin,
    };
  }

  /** Tell the server what the panes want. A stage that this source lacks gives way to the last two. */
  private show(onlyIfChanged = false): void {
    const { stages } = this;
    const passes = Object.fromEntries(
      (this.lastBuilt?.passes ?? []).map((name) => [name, this.explained?.passes[name] ?? null]),
    );
    this.panes.forEach((pane, index) => {
      const wanted = settings.stages[index];
      const usual = stages.at(index - 2) ?? stages[0];
      pane.offer(stages, stages.includes(wanted) ? wanted : usual, passes);
      const hidden = index > 0 && (!settings.both || stages.length < 2);
      pane.root.hidden = (pane.root.previousElementSibling as HTMLElement).hidden = hidden;
    });
    const wishes = {
      ...this.runPanel.block,
      stages: this.panes.filter((pane) => !pane.root.hidden).map((pane) => pane.stage),
      symbol: this.takesOneKernel ? "" : this.picker.value,
      clean: settings.clean,
      against: this.against.value,
    };
    const changed = JSON.stringify(wishes) !== JSON.stringify(this.lastWishes);
    if (changed || !onlyIfChanged) this.connection.send("show", (this.lastWishes = wishes));
  }

  private onBuilt(reply: Replies["built"]): void {
    [this.lastBuilt, this.assemblyFailed] = [reply, false];
    if (reply.succeeded) withdraw("request");
    this.problems.clear();
    this.problems.set("compile", reply.revision, reply.diagnostics);
    this.options.hintSizes(reply.sizes);
    if (reply.revision === this.revision) this.showOutcome();
    for (const part of [...this.panes.map((pane) => pane.root), find("#resources")]) {
      part.dataset.state = reply.succeeded ? "busy" : "failed";
    }
    if (reply.succeeded || reply.kernels.length) this.fillPicker(reply);
    if (reply.succeeded) {
      this.options.offerChips(reply.chips, reply.chip);
      this.named.show(reply.named, reply.revision);
      this.stages = reply.stages;
      this.show(true);
    }
  }

  /** A kernel stays picked when an edit to its parameters changes its symbol. */
  private fillPicker({ kernels, kernel, has_whole: hasWhole }: Replies["built"]): void {
    const bareName = (name: string) => name.replace(/\(.*/, "");
    const all: Entry[] = hasWhole && kernels.length > 1 ? [["*", "All kernels"]] : [];
    const entries = [...kernels, ...all];
    const picked =
      entries.find(([symbol]) => symbol === (kernel || this.sources.draft.kernel)) ??
      entries.find(([, name]) => bareName(name) === bareName(this.picker.name)) ??
      entries[0];
    this.picker.fill(entries, picked);
  }

  private onResources({ build, succeeded, kernels, diagnostics }: Replies["resources"]): void {
    if (!this.lastBuilt?.succeeded) return;
    this.problems.set("assemble", build, diagnostics);
    find("#resources").dataset.state = succeeded ? "fresh" : "failed";
    this.assemblyFailed = !succeeded;
    if (!succeeded) return this.showOutcome();
    showResources(kernels);
    const isPython =
      this.sources.draft.language === "python" || "source" in this.sources.base.origin;
    this.runPanel.describe(kernels[0], isPython, this.sources.draft.language === "python");
  }

  private showOutcome(remark = ""): void {
    const { succeeded, compiler, seconds } = this.lastBuilt!;
    if (this.assemblyFailed) this.setStatus("failed", "ptxas found errors");
    else if (succeeded) this.setStatus("fresh", `${compiler} · ${duration(seconds)}${remark}`);
    else this.setStatus("failed", compiler ? `${compiler} found errors` : "Not compiled");
  }

  private setStatus(state: string, text: string): void {
    const status = find("#status");
    const said = this.connection.isOpen ? [state, text] : ["failed", "The pad has stopped"];
    [status.dataset.state, status.textContent] = said;
  }
}

startTheme();
startHandles();
const connection = new Connection();
connection.on("hello", (hello) => new Pad(hello, connection));
connection.on("closed", () => {
  const advice = "What you type from now on stays in this browser until a pad opens at this port.";
  notify("stopped", `The pad has stopped. Start it again and open its new address. ${advice}`, {});
});
