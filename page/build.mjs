// Bundles the page into the Python package, with the licences of what it includes.
import { createHash } from "node:crypto";
import { copyFileSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const out = "../src/warploom/pad/static";

// A test compares this digest with the sources, so that a stale bundle cannot be committed.
const digest = createHash("sha256");
for (const name of readdirSync("src").sort()) digest.update(readFileSync(`src/${name}`));

const { metafile } = await build({
  entryPoints: [
    { in: "src/main.ts", out: "pad" },
    { in: "src/pad.css", out: "pad" },
  ],
  outdir: out,
  bundle: true,
  minify: true,
  metafile: true,
  target: "es2022",
  banner: { js: `// Built from page/src, ${digest.digest("hex")}. See licenses.txt.` },
});
copyFileSync("src/index.html", `${out}/index.html`);

const inputs = Object.keys(metafile.inputs);
const packages = inputs.flatMap((path) => path.match(/^node_modules\/(@[^/]+\/)?[^/]+/g) ?? []);
const licences = [...new Set(packages)]
  .sort()
  .map((path) => `${path.replace("node_modules/", "")}\n\n${readFileSync(`${path}/LICENSE`)}`);
writeFileSync(`${out}/licenses.txt`, licences.join("\n\n"));
