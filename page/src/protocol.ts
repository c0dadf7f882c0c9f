/** What the server says, and the socket that it says it on. `pad/session.py` is the other end. */

export type Language = "cuda" | "python" | "ptx" | "sass" | "cubin";

export interface Control {
  stall: number;
  yields: boolean;
  write_barrier: number | null;
  read_barrier: number | null;
  waits_for: number[];
}

export interface Row {
  text: string;
  kind: "instruction" | "label" | "directive" | "comment";
  change?: "added" | "removed";
  copy?: string;
  opcode?: string;
  reads?: string[];
  writes?: string[];
  /** The line of the source as it was compiled. `Anchors` knows where that is now. */
  source?: number;
  ptx?: number;
  live?: number;
  address?: number;
  control?: Control;
  /** Innermost first. The source itself has no file name. */
  frames?: [file: string, line: number][];
}

export interface Listing {
  stage: string;
  build: number;
  dialect: string;
  rows: Row[];
  jumps: [from: number, to: number][];
  peak: number;
  idle: number[];
  help: Record<string, string>;
}

export interface Diagnostic {
  severity: "error" | "warning" | "info";
  message: string;
  file: string;
  line: number;
  column: number;
  detail: string;
}

export interface Argument {
  name: string;
  dtype: string;
  value: string;
  fill: string;
}

export interface Kernel {
  symbol: string;
  name: string;
  is_kernel: boolean;
  threads: number;
  figures: Record<string, number | null>;
  changes: Record<string, number>;
  occupancy?: string;
  arguments: Argument[];
}

export interface Trace {
  launches: { name: string; blocks: number; waves: number; tail: number; idle_share: number }[];
  multiprocessors: number;
  /** Times are in nanoseconds. */
  blocks: [multiprocessor: number, start: number, end: number][];
  detail: Detail | null;
}

export interface Detail {
  summary: string;
  rows: string[];
  activities: [label: string, colour: string][];
  /** `bottom` and `height` are shares of a row. */
  boxes: [
    row: number,
    activity: number,
    start: number,
    end: number,
    bottom: number,
    height: number,
  ][];
}

export type Distances = [row: number, distance: number][];

export interface Replies {
  hello: {
    file: { path: string; name: string; language: Language } | null;
    samples: { name: string; title: string; language: Language; text: string }[];
    languages: Record<string, Language>;
    targets: Record<string, string>;
    dtypes: string[];
    fills: string[];
    largest_message: number;
  };
  built: {
    revision: number;
    succeeded: boolean;
    compiler: string;
    seconds: number;
    stages: string[];
    kernels: [symbol: string, name: string][];
    kernel: string;
    /** Whether all of the kernels can be shown at once. */
    has_whole: boolean;
    chips: string[];
    chip: string;
    named: { name: string; text: string | null } | null;
    passes: string[];
    sizes: Record<string, number>;
    diagnostics: Diagnostic[];
  };
  moved: { revision: number; build: number; moves: Record<number, [number, number]> };
  explained: {
    build: number;
    remarks: [line: number, topic: string, text: string][];
    passes: Record<string, [added: number, removed: number]>;
  };
  listing: Listing;
  "no listing": { stage: string; message: string };
  resources: { build: number; succeeded: boolean; kernels: Kernel[]; diagnostics: Diagnostic[] };
  relatives: { stage: string; row: number; precedents: Distances; dependents: Distances };
  file: { text: string; version: string };
  "file error": { message: string };
  drafts: { entries: [key: string, stamp: string, draft: object | null][]; errors: string[] };
  kept: { key: string; stamp: string; error: string };
  opened: { name: string; language: Language; text: string; cubin: string };
  download: { name: string; data: string };
  editable: {
    build: number;
    name: string;
    kernel: string;
    text: string;
    cubin: string;
    place?: { chip: string; kernel: string };
  };
  named: { text: string };
  written: { path: string };
  saved: { text: string; version: string };
  gpu: { name?: string; target?: string; reason?: string };
  ran: {
    device: string;
    timing: [median: number, low: number, high: number];
    outputs: Record<string, string[]>;
    trace: Trace | null;
    original: [median: number, low: number, high: number] | null;
    differences: Record<string, number>;
  };
  "not run": { message: string; hint: string };
  refused: { message: string };
  closed: object;
}

export class Connection {
  private socket = new WebSocket(new URL("socket", location.href.replace(/^http/, "ws")));
  private events = new EventTarget();
  private largest = Infinity;

  constructor() {
    this.socket.onmessage = (event) => this.announce(JSON.parse(event.data));
    this.socket.onclose = () => this.announce({ type: "closed" });
    this.on("hello", (hello) => (this.largest = hello.largest_message));
  }

  get isOpen(): boolean {
    return this.socket.readyState === WebSocket.OPEN;
  }

  on<Type extends keyof Replies>(type: Type, listener: (reply: Replies[Type]) => void): void {
    this.events.addEventListener(type, (event) => listener((event as CustomEvent).detail));
  }

  /** Whether it was sent. A message that is too large would close the socket. */
  send(type: string, fields: object = {}): boolean {
    const text = JSON.stringify({ ...fields, type });
    const fits = 3 * text.length < this.largest || new Blob([text]).size < this.largest;
    if (this.isOpen && fits) this.socket.send(text);
    return this.isOpen && fits;
  }

  private announce(reply: { type: string }): void {
    this.events.dispatchEvent(new CustomEvent(reply.type, { detail: reply }));
  }
}
