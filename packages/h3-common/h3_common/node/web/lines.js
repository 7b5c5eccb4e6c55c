// Turns the text of a summary into lines, and those into elements. Nothing in the text is ever read as markup.

export const LINE_HEIGHT = 15; // pixels
export const HEADLINE_FONT = "13px Arial, sans-serif";
export const DETAIL_FONT = "11px ui-monospace, Consolas, monospace";
const HEADLINES = 2;
const PASS = /^Pass \d+ of \d+ \(/; // where a node has served several sampling runs

// A bar in a summary is made of these, so that it also reads in a log.
const SHADES = { "█": "#0072b2", "▓": "#e69f00", "▒": "#009e73", "▚": "#cc79a7", "░": "#8886" };
const SHADE = `[${Object.keys(SHADES).join("")}]`;
// No line breaks between a figure and its unit, or inside an entry of a bar's legend.
const UNBREAKABLE = new RegExp(`(?<=\\d) (?=(s|min|dB|[KMG]iB)\\b)|(?<=${SHADE}( \\w+)?) `, "g");

const ruler = document.createElement("canvas").getContext("2d");

export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** `lines`, with the rows of a Markdown table set in columns. */
function aligned(lines) {
  const cells = (line) => line.split("|").slice(1, -1).map((cell) => cell.trim());
  const isRow = (line) => /^\| .* \|$/.test(line);
  const rows = lines.filter(isRow).map(cells);
  const width = (column) => Math.max(...rows.map((row) => (row[column] ?? "").length));
  const pad = (cell, column) => (column ? cell.padStart(width(column)) : cell.padEnd(width(column)));
  const kept = lines.filter((line) => !/^\|[-:| ]+\|$/.test(line));
  return kept.map((line) => (isRow(line) ? cells(line).map(pad).join("  ") : line));
}

/** Each line as { text, kind, folds }. Two headlines open each pass, and the bars of a single pass stay in view. */
export function parse(summary) {
  const lines = summary ? aligned(summary.replace(UNBREAKABLE, "\u00a0").split("\n")) : [];
  let start = 0;
  return lines.map((text, index) => {
    if (PASS.test(text)) start = index;
    const kind = new RegExp(SHADE).test(text) ? "bar" : index - start < HEADLINES ? "headline" : "detail";
    return { text, kind, folds: kind === "detail" || (kind === "bar" && PASS.test(summary)) };
  });
}

/** How many lines `line` wraps to in `width` pixels. It is worked out, because a node out of view has no elements. */
export function wrappedCount({ text, kind }, width) {
  ruler.font = kind === "detail" || kind === "bar" ? DETAIL_FONT : HEADLINE_FONT;
  let [count, used] = [1, 0];
  for (const word of text.split(/(?<= )/)) {
    if (used && used + ruler.measureText(word.trimEnd()).width > width) [count, used] = [count + 1, 0];
    used += ruler.measureText(word).width;
    while (used - ruler.measureText(" ").width > width) [count, used] = [count + 1, used - width];
  }
  return count;
}

export function draw({ text, kind }) {
  const line = element("div", { className: `h3-packs-${kind}` });
  for (const part of text.split(new RegExp(`(${SHADE})`))) {
    const style = `color: transparent; background: ${SHADES[part]}`;
    line.append(Object.hasOwn(SHADES, part) ? element("span", { textContent: part, style }) : part);
  }
  return line;
}
