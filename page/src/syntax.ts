/** Syntax colours: one pattern for every assembly and IR, and Lezer's parsers for the sources. */

import { cpp } from "@codemirror/lang-cpp";
import { python } from "@codemirror/lang-python";
import { HighlightStyle, StreamLanguage, syntaxHighlighting } from "@codemirror/language";
import type { Extension } from "@codemirror/state";
import { tags } from "@lezer/highlight";
import type { Language, Row } from "./protocol";

export interface Token {
  from: number;
  to: number;
  text: string;
  style: string;
}

const LONGEST_COLOURED = 1000;
const TOKEN =
  /\/\/.*|\/\*.*?\*\/|"[^"]*"|@!?|%[\w$']+(?:\.\d+|\.[xyz]\b)?|[vsa]\[\d+:\d+\]|\.?[\w$]+(?:::\w+)*/g;
const SPECIAL =
  /^(U?RZ|U?PT|SR_?\w+|%?(n?(tid|ctaid|clusterid)|laneid|warpid|smid)\b.*|vcc\w*|exec\w*)$/;

export function tokens(row: Row): Token[] {
  if (row.kind === "comment") return [{ from: 0, to: row.text.length, text: "", style: "comment" }];
  const opcode = row.opcode ?? "";
  const opcodeAt = opcode ? row.text.indexOf(opcode) : -1;
  return [...row.text.slice(0, LONGEST_COLOURED).matchAll(TOKEN)].map(
    ({ 0: text, index: from }) => {
      const inOpcode = opcodeAt <= from && from < opcodeAt + opcode.length;
      const style = inOpcode ? (from === opcodeAt ? "opcode" : "modifier") : styleOf(text, row);
      return { from, to: from + text.length, text, style };
    },
  );
}

/** The registers of one of AMD's ranges, such as `v[0:3]`. */
export function spanned(word: string): string[] {
  const [, bank, first, last] = word.match(/^([vsa])\[(\d{1,3}):(\d{1,3})\]$/) ?? [];
  return bank
    ? Array.from({ length: +last - +first + 1 }, (_, step) => bank + (+first + step))
    : [];
}

function styleOf(text: string, row: Row): string {
  if (text[0] === "/") return "comment";
  if (text[0] === '"') return "string";
  if (row.kind === "label" || /^(L\d+|\$L\w+|\.L\w+)$/.test(text)) return "label";
  if (text[0] === ".") return row.kind === "instruction" ? "modifier" : "keyword";
  if (text[0] === "@" || /^(U?P|%?p)\d+$/.test(text)) return "predicate";
  if (/^\d/.test(text)) return "number";
  if (SPECIAL.test(text)) return "special";
  const isRegister = row.reads?.includes(text) || row.writes?.includes(text);
  return isRegister || /^(%|U?R\d+$|[vsa]\[)/.test(text) ? "register" : "name";
}

const assembly = StreamLanguage.define({
  languageData: { commentTokens: { line: "//" } },
  token(stream) {
    const startsStatement = /^\s*(@\S+\s+)?$/.test(stream.string.slice(0, stream.pos));
    if (stream.match(/\/\/.*/)) return "comment";
    if (stream.match(/\{stall[^}]*\}/)) return "comment";
    if (startsStatement && stream.match(/![A-Za-z]\w+/)) return "meta";
    if (stream.match(/\.?[\w$]+:(?!:)/)) return "labelName";
    if (stream.match(/@!?%?\w+|%[\w.]+|U?[RP](\d+|[ZT])\b/)) return "propertyName";
    if (stream.match(/\.[\w:]+/)) return "typeName";
    if (stream.match(/\d[\w.]*/)) return "number";
    if (stream.match(/[\w$]+/)) return startsStatement ? "keyword" : null;
    stream.next();
    return null;
  },
});

const colours = HighlightStyle.define([
  { tag: [tags.keyword, tags.processingInstruction], class: "syntax-keyword" },
  { tag: tags.comment, class: "syntax-comment" },
  { tag: [tags.number, tags.bool, tags.null], class: "syntax-number" },
  { tag: tags.string, class: "syntax-string" },
  { tag: [tags.typeName, tags.meta], class: "syntax-special" },
  { tag: tags.propertyName, class: "syntax-register" },
  { tag: tags.labelName, class: "syntax-label" },
  { tag: tags.function(tags.variableName), class: "syntax-function" },
  { tag: tags.function(tags.definition(tags.variableName)), class: "syntax-function" },
]);

export function highlighting(language: Language): Extension {
  const parser = language === "python" ? python() : language === "cuda" ? cpp() : assembly;
  return [parser, syntaxHighlighting(colours)];
}
