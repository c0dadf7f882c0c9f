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
  };
  built: {
    revision: number;
    succeeded: boolean;
    compiler: string;
    seconds: number;
    stages: string[];
    kernels: [symbol: string, name: string][];
    kernel: string;
    sizes: Record<string, number>;
    diagnostics: Diagnostic[];
  };
  moved: { revision: number; build: number; moves: Record<number, [number, number]> };
  listing: Listing;
  "no listing": { stage: string; message: string };
  resources: { build: number; succeeded: boolean; kernels: Kernel[]; diagnostics: Diagnostic[] };
  relatives: { stage: string; row: number; precedents: Distances; dependents: Distances };
  file: { text: string; cubin: string; version: string };
  editable: { text: string; cubin: string };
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

  constructor() {
    this.socket.onmessage = (event) => this.announce(JSON.parse(event.data));
    this.socket.onclose = () => this.announce({ type: "closed" });
  }

  on<Type extends keyof Replies>(type: Type, listener: (reply: Replies[Type]) => void): void {
    this.events.addEventListener(type, (event) => listener((event as CustomEvent).detail));
  }

  send(type: string, fields: object = {}): void {
    if (this.socket.readyState === WebSocket.OPEN) {
      this.socket.send(JSON.stringify({ ...fields, type }));
    }
  }

  private announce(reply: { type: string }): void {
    this.events.dispatchEvent(new CustomEvent(reply.type, { detail: reply }));
  }
}
