/** What can be edited: the file that the pad was given, the samples, and a scratch page. */

import { element, find, notify } from "./dom";
import type { Editor } from "./editor";
import type { Values } from "./options";
import type { Connection, Language, Replies } from "./protocol";
import { keep, load } from "./storage";

const LARGEST_UPLOAD = 16 * 2 ** 20;
const EDITED = "edited";
const SAMPLE_OPTIONS: Record<string, Values> = { "gemm.py": { dtype: "bfloat16" } };

export interface Draft {
  language: Language;
  /** Null while it is as the file or the sample has it. */
  text: string | null;
  /** The version of the file that the text was edited from. */
  version: string;
  options: Values;
  kernel: string;
}

/** A listing that was opened for editing, with the request if a Python kernel made it. */
interface Listed {
  text: string;
  cubin: string;
  origin: object;
}

export class Sources {
  draft!: Draft;
  cubin = "";
  private key = "";
  private disk?: Replies["file"];
  private menu = find<HTMLSelectElement>("#sources");
  private fileKey: string;
  private listed = load<Listed>("listed", { text: "", cubin: "", origin: {} });

  constructor(
    private hello: Replies["hello"],
    private editor: Editor,
    private connection: Connection,
    private events: { opened(): void; cubinChanged(): void },
  ) {
    const { file, samples } = hello;
    this.fileKey = `file ${file?.path ?? ""}`;
    const group = (label: string, options: HTMLOptionElement[]) =>
      element("optgroup", { label }, ...options);
    const inLanguage = (language: Language) =>
      samples
        .filter((each) => each.language === language)
        .map((each) => new Option(each.title, each.name));
    this.menu.append(
      ...(file ? [new Option(file.name, this.fileKey)] : []),
      new Option("Scratch", "scratch"),
      element("option", { value: EDITED, hidden: !this.listed.text }, "Edited SASS"),
      group("CUDA C++ samples", inLanguage("cuda")),
      group("Warploom Python samples", inLanguage("python")),
      group("PTX samples", inLanguage("ptx")),
    );
    this.menu.onchange = () => this.open(this.menu.value);
    find("#revert").onclick = () => this.takeOriginal();
    find("#save").onclick = () => this.save();
    const language = find<HTMLSelectElement>("#language");
    language.onchange = () => this.openScratch(language.value as Language, editor.text);
    this.acceptUploads();
    connection.on("file", (contents) => this.onDisk(contents));
    connection.on("saved", ({ text, version }) => {
      this.disk = { text, version, cubin: "" };
      if (this.isFile) this.draft.version = version;
      this.remember();
    });
  }

  get isFile(): boolean {
    return this.key === this.fileKey;
  }

  get origin(): object {
    return this.key === EDITED ? this.listed.origin : {};
  }

  /** Edits to an earlier listing are not dropped unasked. */
  edit(listed: Listed): void {
    const start = () => {
      keep("listed", (this.listed = listed));
      keep(`draft ${EDITED}`, { kernel: this.draft.kernel });
      find(`[value=${EDITED}]`, this.menu).hidden = false;
      this.open(EDITED);
    };
    if (load(`draft ${EDITED}`, { text: null }).text === null) return start();
    notify("You have edited SASS already.", {
      "Replace it with this listing": start,
      "Go to it": () => this.open(EDITED),
    });
  }

  /** A file waits until the server has sent it. */
  start(): void {
    if (!this.hello.file) this.open(this.lastOpened());
  }

  remember(): void {
    const { text } = this.editor;
    const edited = text !== this.original;
    this.draft.text = edited ? text : null;
    if (!edited && this.isFile) this.draft.version = this.disk!.version;
    const kept = keep(`draft ${this.key}`, this.draft);
    window.onbeforeunload = kept ? null : (event) => event.preventDefault();
    find("#revert").hidden = !edited || this.key === "scratch";
    find("#save").hidden = !edited || !this.isFile;
    const name = this.menu.selectedOptions[0].text;
    document.title = `${edited && this.isFile ? "• " : ""}${name} – Warploom pad`;
  }

  save(version = this.draft.version): void {
    if (this.isFile) return this.connection.send("save", { text: this.editor.text, version });
    const download = () => {
      const suffix = Object.entries(this.hello.languages).find(
        ([, each]) => each === this.draft.language,
      )!;
      const href = URL.createObjectURL(new Blob([this.editor.text]));
      element("a", { href, download: `kernel${suffix[0]}` }).click();
      URL.revokeObjectURL(href);
    };
    notify("This draft is kept in the browser. To work on a file, run: warploom pad FILE", {
      Download: download,
      Dismiss() {},
    });
  }

  private get original(): string {
    if (this.isFile) return this.disk!.text;
    if (this.key === EDITED) return this.listed.text;
    return this.hello.samples.find((each) => each.name === this.key)?.text ?? "";
  }

  private lastOpened(): string {
    const first = this.hello.file ? this.fileKey : this.hello.samples[0].name;
    const { key } = load(`opened ${this.fileKey}`, { key: first });
    return [...this.menu.options].some((option) => option.value === key) ? key : first;
  }

  private open(key: string, cubin = ""): void {
    this.key = this.menu.value = key;
    keep(`opened ${this.fileKey}`, { key });
    const known = this.isFile
      ? this.hello.file
      : this.hello.samples.find((each) => each.name === key);
    const options = SAMPLE_OPTIONS[key] ?? {};
    const fresh: Draft = {
      language: known?.language ?? (key === EDITED ? "sass" : "cuda"),
      text: null,
      version: "",
      options,
      kernel: "",
    };
    this.draft = load(`draft ${key}`, fresh);
    this.cubin = this.isFile ? this.disk!.cubin : key === EDITED ? this.listed.cubin : cubin;
    const language = find<HTMLSelectElement>("#language");
    [language.value, language.disabled] = [this.draft.language, key !== "scratch"];
    find("#notice").hidden = true;
    this.editor.open(this.draft.text ?? this.original, this.draft.language);
    this.remember();
    this.events.opened();
    if (this.isFile) this.settle();
  }

  private openScratch(language: Language, text: string): void {
    keep("draft scratch", { ...load("draft scratch", {}), language, text });
    this.open("scratch");
  }

  private takeOriginal(): void {
    find("#notice").hidden = true;
    this.editor.replace(this.original);
    this.remember();
  }

  private onDisk(contents: Replies["file"]): void {
    const isFirst = !this.disk;
    this.disk = contents;
    if (isFirst) return this.open(this.lastOpened());
    if (!this.isFile) return;
    if (this.cubin !== contents.cubin) {
      this.cubin = contents.cubin;
      this.events.cubinChanged();
    }
    this.settle();
  }

  /** Follow the file, unless it and the editor have both changed: then the user decides. */
  private settle(): void {
    const { version, text } = this.disk!;
    if (version === this.draft.version) return;
    if (version && (this.draft.text === null || this.draft.text === text))
      return this.takeOriginal();
    const what = version ? "was changed by another program" : "is no longer there";
    notify(`${this.hello.file!.name} ${what}.`, {
      "Load it, dropping my edits": () => this.takeOriginal(),
      "Overwrite it with mine": () => this.save(version),
      "Decide later"() {},
    });
  }

  private acceptUploads(): void {
    const input = find<HTMLInputElement>("#upload");
    find("#open").onclick = () => input.click();
    input.accept = Object.keys(this.hello.languages).join();
    input.onchange = () => this.upload(input.files![0]).then(() => (input.value = ""));
    window.ondragover = (event) => event.preventDefault();
    const onDrop = (event: DragEvent) => {
      if (!event.dataTransfer?.files.length) return;
      event.preventDefault();
      event.stopPropagation();
      this.upload(event.dataTransfer.files[0]);
    };
    window.addEventListener("drop", onDrop, true);
  }

  /** A copy goes to the scratch page, where undo brings back what was there. */
  private async upload(file: File): Promise<void> {
    const language = this.hello.languages[file.name.replace(/.*\./, ".").toLowerCase()];
    if (!language) return notify(`${file.name} is not CUDA C++, Python, PTX, SASS or a cubin.`);
    if (file.size > LARGEST_UPLOAD) return notify(`${file.name} is over the limit of 16 MiB.`);
    const bytes = new Uint8Array(await file.arrayBuffer());
    keep("draft scratch", { ...load("draft scratch", {}), language });
    if (language === "cubin") {
      return this.open(
        "scratch",
        btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")),
      );
    }
    this.open("scratch");
    const encoding = bytes[0] === 0xff ? "utf-16le" : bytes[0] === 0xfe ? "utf-16be" : "utf-8";
    this.editor.replace(new TextDecoder(encoding).decode(bytes));
  }
}
