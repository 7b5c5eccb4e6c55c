// The box on a node that shows its summary: two lines, details that unfold, a chart, and a button that copies the text.
// The front end's own box shows three lines, breaks words and drops what looks like a tag.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { DETAIL_FONT, draw, element, HEADLINE_FONT, LINE_HEIGHT, parse, wrappedCount } from "./lines.js";
import { pushDown, roomFor } from "./room.js";

// Also the widget's name. The front end removes its own "$$node-text-preview" whenever a job ends.
const TYPE = "h3-packs-summary";
const WAITING = "The summary appears here after a run.";
const EARLIER = "From an earlier run:";
const NOTHING = { text: "", copy: "", images: [], current: true };
// The least is kept free from the start, so that a usual summary does not grow its node. More than the most scroll.
const [LEAST_LINES, MOST_LINES] = [5, 30];
const [FIRST_WIDTH, WIDGET_MARGIN, PADDING, INDENT, BUTTONS, CHART] = [400, 10, 6, 12, 20, 220]; // pixels

export const STYLE = `
.${TYPE} { display: flex; flex-direction: column; height: 100%; border-radius: 6px; overflow: hidden;
  color: var(--input-text); background: var(--comfy-input-bg); }
.${TYPE} pre { flex: 1 1 auto; min-height: 0; margin: 0; padding: ${PADDING}px; overflow: auto;
  font: ${HEADLINE_FONT}; line-height: ${LINE_HEIGHT}px; white-space: pre-wrap; overflow-wrap: anywhere;
  user-select: text; cursor: text; }
.${TYPE} pre div { min-height: ${LINE_HEIGHT}px; }
.${TYPE} pre:empty::before { content: "${WAITING}"; opacity: 0.5; }
.${TYPE} .h3-packs-detail, .${TYPE} .h3-packs-bar { font: ${DETAIL_FONT}; line-height: ${LINE_HEIGHT}px;
  padding-left: ${INDENT}px; text-indent: -${INDENT}px; }
.${TYPE} .h3-packs-bar span { display: inline-block; width: 1ch; height: 10px; overflow: hidden; }
.${TYPE} .h3-packs-headline + .h3-packs-headline { opacity: 0.8; }
.${TYPE} .h3-packs-mark { color: #e69f00; font-style: italic; }
.${TYPE} .h3-packs-mark ~ div[class] { opacity: 0.55; }
.${TYPE} a { flex: 1000 0 ${CHART}px; position: relative; }
.${TYPE} img { position: absolute; width: 100%; height: 100%; object-fit: contain; }
.${TYPE} pre:has(.h3-packs-mark) + a { opacity: 0.4; }
.${TYPE} footer { flex: 0 0 ${BUTTONS}px; display: flex; justify-content: flex-end; gap: 12px; padding: 0 ${PADDING}px; }
.${TYPE} button { padding: 0; border: 0; background: none; color: inherit; font: ${HEADLINE_FONT}; cursor: pointer;
  opacity: 0.7; text-decoration: underline; }
.${TYPE} button:hover, .${TYPE} button:focus-visible { opacity: 1; }
.${TYPE} [hidden] { display: none; }`;

const boxes = new WeakMap();

export const boxOf = (node) => boxes.get(node.widgets?.find((widget) => widget.type === TYPE)?.element);

/** Not through navigator.clipboard, which a page served over plain HTTP from another machine lacks. */
function copyToClipboard(text) {
  const copy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
    event.stopImmediatePropagation(); // or the front end copies the selected nodes over it
  };
  window.addEventListener("copy", copy, { capture: true, once: true });
  document.execCommand("copy");
}

/** The front end calls some functions of ours while it draws, saves or queues, and a fault there would stop it. */
export function guarded(action, fallback) {
  const warn = (error) => {
    console.warn("h3-packs: a summary cannot be shown. It is in ComfyUI's log.", error);
    return fallback;
  };
  return (...args) => {
    try {
      const result = action(...args);
      return result instanceof Promise ? result.catch(warn) : result;
    } catch (error) {
      return warn(error);
    }
  };
}

/** Run `action` after whatever `node` already does in its callback `name`. */
function chain(node, name, action) {
  const before = node[name];
  node[name] = function (...args) {
    before?.apply(this, args);
    guarded(action)(...args);
  };
}

class Box {
  said = NOTHING;
  unfolded = false;
  lines = [];
  mostLines = MOST_LINES;
  added = false;
  grown = { to: 0 }; // the node's height `from` before the text needed more, and `to` after, once that is known

  constructor(node) {
    this.node = node;
    this.element = element("div", { className: TYPE });
    this.body = this.element.appendChild(element("pre"));
    this.chart = this.element.appendChild(element("a", { hidden: true, target: "_blank", title: "Open the chart" }));
    // The file is a temporary one, and may be gone.
    this.chart.append(element("img", { alt: "Chart", onerror: () => ((this.chart.hidden = true), this.resize()) }));
    this.fold = element("button", { hidden: true, onclick: () => this.toggle() });
    this.copy = element("button", { hidden: true, onclick: () => this.copyAll() });
    this.element.appendChild(element("footer")).append(this.fold, this.copy);
  }

  marked(text) {
    return this.said.current ? text : `${EARLIER}\n${text}`;
  }

  /** Put the element on the page where the front end forgets to. It offers no call for that, so this may fail alone. */
  mount() {
    const { node } = this;
    if (!node.graph) return;
    // A node that takes an original's place gets no onAdded, which is what registers a widget's element.
    if (!this.added) {
      node.onAdded(node.graph);
      // It also gets the original's size, which has no room for a summary.
      node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
      pushDown(node);
    }
    // On front end 1.47, after an undo a Vue node goes on showing the element of the node that had its id before.
    const shown = document.querySelector(`[data-node-id="${CSS.escape(node.id)}"] .${TYPE}`);
    if (node.graph === app.canvas.graph && shown && shown !== this.element) shown.replaceWith(this.element);
  }

  show(said = NOTHING) {
    if (JSON.stringify(said) === JSON.stringify(this.said)) return;
    this.said = said;
    const [image] = said.images;
    this.chart.hidden = !image;
    if (image) this.chart.href = this.chart.firstChild.src = api.apiURL(`/view?${new URLSearchParams(image)}`);
    this.render();
  }

  toggle() {
    this.unfolded = !this.unfolded;
    this.render();
  }

  copyAll() {
    copyToClipboard(this.marked(this.said.copy));
    this.copy.textContent = "Copied";
  }

  render() {
    const lines = [...(this.said.current ? [] : [{ text: EARLIER, kind: "mark" }]), ...parse(this.said.text)];
    const isFolded = (line) => line.folds && !this.unfolded;
    this.lines = lines.filter((line) => !isFolded(line));
    this.body.replaceChildren(...lines.map((line) => Object.assign(draw(line), { hidden: isFolded(line) })));
    this.fold.hidden = !lines.some((line) => line.folds);
    this.fold.textContent = this.unfolded ? "Hide details" : "Details";
    this.fold.ariaExpanded = String(this.unfolded);
    Object.assign(this.copy, { hidden: !this.said.text, textContent: "Copy" });
    this.resize();
  }

  height() {
    const width = Math.max(100, this.node.size[0] - 2 * (WIDGET_MARGIN + PADDING) - INDENT);
    const count = this.lines.reduce((sum, line) => sum + wrappedCount(line, width), 0);
    const shown = Math.max(Math.min(count, this.mostLines), LEAST_LINES);
    return shown * LINE_HEIGHT + 2 * (WIDGET_MARGIN + PADDING) + BUTTONS + (this.chart.hidden ? 0 : CHART);
  }

  /** The height that the user gave a node which is now `height` tall. */
  ownHeight(height) {
    return height === (this.grown.to ?? height) ? this.grown.from : height;
  }

  resize() {
    const { node } = this;
    const from = this.ownHeight(node.size[1]);
    // Unless the user asks for the details, the text scrolls before it covers another node.
    this.mostLines = LEAST_LINES;
    const room = this.unfolded ? Infinity : Math.max(from, roomFor(node)) - node.computeSize()[1];
    this.mostLines = Math.min(LEAST_LINES + Math.max(0, Math.floor(room / LINE_HEIGHT)), MOST_LINES);
    this.body.style.maxHeight = LiteGraph.vueNodesMode ? `${this.mostLines * LINE_HEIGHT + 2 * PADDING}px` : "";
    const to = Math.max(from, node.computeSize()[1]);
    if (to !== node.size[1]) node.setSize([node.size[0], to]);
    // A Vue node takes its height from its content, when that has been laid out.
    const grown = (this.grown = { from });
    requestAnimationFrame(() => requestAnimationFrame(() => (grown.to = node.size[1])));
    node.setDirtyCanvas(true, true);
  }
}

export function addBox(node) {
  const box = new Box(node);
  boxes.set(box.element, box);
  chain(node, "onAdded", () => (box.added = true));
  // Growing for a text is not an edit. If it were saved, each Ctrl+Z would undo only that, and the node would regrow.
  chain(node, "onSerialize", (saved) => (saved.size[1] = box.ownHeight(saved.size[1])));
  const widget = node.addDOMWidget(TYPE, TYPE, box.element, {
    serialize: false,
    hideOnZoom: false,
    hideInPanel: true,
    getMinHeight: guarded(() => box.height(), 0),
  });
  widget.serialize = false;
  // The box draws the chart that belongs to its text. The front end would add the last that it saw under this id.
  node.hideOutputImages = true;
  node.onDrawBackground = undefined;
  // A saved node gets its own size afterwards.
  node.setSize([Math.max(node.size[0], FIRST_WIDTH), Math.max(node.size[1], node.computeSize()[1])]);
}
