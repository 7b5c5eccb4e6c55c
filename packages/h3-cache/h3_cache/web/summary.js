// Shows what an h3-packs node reports, in a box that fits the text and can be copied from. Every pack ships this file.
// The front end's own box shows three lines, breaks words, drops what looks like a tag, and misses nodes in subgraphs.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const EXTENSION = "h3-packs.summary";
// The front end writes to the widget of this name, and adds its own only where there is none.
const WIDGET = "$$node-text-preview";
const WAITING = "The summary appears here after a run.";
const [CHARACTER, LINE, MARGINS, MOST_LINES] = [6.7, 15, 40, 24]; // pixels, of the font below

const STYLE = `
.h3-packs-summary { position: relative; height: 100%; min-height: 27px; color: var(--input-text); }
.h3-packs-summary pre {
  box-sizing: border-box; height: 100%; margin: 0; padding: 6px 8px; overflow: auto; border-radius: 6px;
  background: var(--comfy-input-bg); font: 11px/${LINE}px ui-monospace, Consolas, monospace;
  white-space: pre-wrap; overflow-wrap: anywhere; user-select: text; cursor: text;
}
.h3-packs-summary pre:empty::before { content: "${WAITING}"; opacity: 0.5; }
.h3-packs-summary button { position: absolute; top: 3px; right: 3px; font-size: 10px; cursor: pointer; opacity: 0; }
.h3-packs-summary:hover button, .h3-packs-summary button:focus-visible { opacity: 1; }
.h3-packs-summary pre:empty + button { display: none; }`;

/** `text` with the rows of a Markdown table set in columns. */
function aligned(text) {
  const lines = text.split("\n").filter((line) => !/^\|[-:| ]+\|$/.test(line));
  const cells = (line) => line.split("|").slice(1, -1).map((cell) => cell.trim());
  const isRow = (line) => /^\| .* \|$/.test(line);
  const rows = lines.filter(isRow).map(cells);
  const width = (column) => Math.max(...rows.map((row) => (row[column] ?? "").length));
  const pad = (cell, column) => (column ? cell.padStart(width(column)) : cell.padEnd(width(column)));
  return lines.map((line) => (isRow(line) ? cells(line).map(pad).join("  ") : line)).join("\n");
}

function addSummary(node) {
  let text = "";
  const box = Object.assign(document.createElement("div"), { className: "h3-packs-summary" });
  const body = box.appendChild(document.createElement("pre"));
  const button = box.appendChild(Object.assign(document.createElement("button"), { textContent: "Copy" }));
  button.onclick = () => {
    // Not navigator.clipboard, which a page served over plain HTTP from another machine lacks.
    const copy = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
      event.stopImmediatePropagation(); // or the front end copies the selected nodes over it
    };
    window.addEventListener("copy", copy, { capture: true, once: true });
    document.execCommand("copy");
    button.textContent = "Copied";
  };

  // By arithmetic, because the element has no size while the node is out of view.
  const height = () => {
    const columns = Math.max(10, Math.floor((node.size[0] - MARGINS) / CHARACTER));
    const wrapped = (body.textContent || WAITING).match(new RegExp(`^$|.{1,${columns}}(?: +|$)|.{${columns}}`, "gm"));
    return Math.min(wrapped.length, MOST_LINES) * LINE + MARGINS - 6;
  };
  const widget = node.addDOMWidget(WIDGET, "h3-packs-summary", box, {
    serialize: false,
    getMinHeight: height,
    getMaxHeight: height,
    getValue: () => text,
    setValue(value) {
      const before = height();
      text = String(value ?? "");
      body.textContent = aligned(text);
      button.textContent = "Copy";
      const spare = node.size[1] - node.computeSize()[1];
      // A node with a chart has no height to spare: the chart fills it.
      if (text && (spare < 0 || node.imgs)) node.setSize([node.size[0], node.size[1] + Math.max(-spare, height() - before)]);
      node.setDirtyCanvas(true, true);
    },
  });
  widget.serialize = false;
}

/** Inside subgraphs an id is a path, such as "140:7". */
function nodeAt(id) {
  return id.split(":").reduce((outer, step) => outer?.subgraph?.getNodeById(step), { subgraph: app.rootGraph });
}

if (!app.extensions.some((extension) => extension.name === EXTENSION)) {
  app.registerExtension({
    name: EXTENSION,
    setup() {
      document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
      api.addEventListener("progress_text", ({ detail }) => {
        const widget = nodeAt(String(detail.nodeId))?.widgets?.find((found) => found.type === "h3-packs-summary");
        if (widget) widget.value = detail.text;
      });
    },
    nodeCreated(node) {
      if (node.comfyClass?.startsWith("H3Packs")) addSummary(node);
    },
  });
}
