// Shows each of our nodes the summary that the server has for the graph that is open. The browser remembers nothing.
// This only listens and asks. It replaces no function of the front end's, so a fault here cannot reach Run.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addBox, boxOf, STYLE } from "./box.js";

// An edit, a prompt's start, a node's report (from packs of 0.2.0, a progress text), a prompt's end or a reconnection.
const OCCASIONS = ["graphChanged", "execution_start", "h3-packs.summary", "progress_text", "status"];
const PAUSE = 50; // milliseconds, in which several occasions become one request

/** Our nodes in `graph` and in its subgraphs, each with its id in a prompt, such as "140:7". */
function ourNodes(graph = app.rootGraph, path = "") {
  return graph.nodes.flatMap((node) => {
    if (node.subgraph) return ourNodes(node.subgraph, `${path}${node.id}:`);
    return boxOf(node) ? [{ node, box: boxOf(node), id: `${path}${node.id}` }] : [];
  });
}

/** The front end draws a node's images itself, so it is told of them as the server would tell it. */
function showImages({ node, box: { images }, id }) {
  const key = node.graph === app.rootGraph ? node.id : `${node.graph.id}:${node.id}`;
  if (JSON.stringify(app.nodeOutputs[key]?.images ?? []) === JSON.stringify(images)) return;
  if (!images.length) node.imgs = undefined;
  api.dispatchCustomEvent("executed", { node: id, display_node: id, output: { images } });
}

function paint({ summaries, latest }) {
  for (const ours of ourNodes()) {
    const { node, box } = ours;
    const said = summaries[node.id];
    if (said) box.show(said.text, !said.current);
    else if (box.written && !latest.includes(box.written)) box.show(box.written, false); // by a pack of 0.1.0
    else box.show(box.text, Boolean(box.text));
    if (said) box.images = said.images;
    showImages(ours);
  }
}

let [timer, asked] = [0, 0];

function refresh() {
  const number = ++asked;
  clearTimeout(timer);
  timer = setTimeout(async () => {
    try {
      const ours = ourNodes();
      if (!ours.length) return;
      for (const { box } of ours) box.mount();
      const body = JSON.stringify(app.rootGraph.serialize());
      const response = await api.fetchApi("/h3-packs/open-graph", { method: "POST", body });
      const answer = await response.json();
      if (!response.ok) throw new Error(answer.error);
      if (number === asked) paint(answer); // or the graph has changed since, and a later answer is on its way
    } catch (error) {
      console.warn("h3-packs: the summaries cannot be shown. They are in ComfyUI's log.", error);
    }
  }, PAUSE);
}

// The front end catches what these throw.
app.registerExtension({
  name: "h3-packs.summary",
  setup() {
    document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
    for (const occasion of OCCASIONS) api.addEventListener(occasion, refresh);
    // The front end puts a chart on the node with its id in whichever tab is open. It is taken back before it loads.
    api.addEventListener("executed", ({ detail }) => {
      for (const ours of ourNodes()) if (detail.prompt_id && ours.id === detail.node) showImages(ours);
    });
    api.addEventListener("execution_start", () => ourNodes().forEach(({ box }) => (box.written = "")));
  },
  nodeCreated(node) {
    if (node.comfyClass?.startsWith("H3Packs")) addBox(node);
  },
  afterConfigureGraph: refresh,
});
