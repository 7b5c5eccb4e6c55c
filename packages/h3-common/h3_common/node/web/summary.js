// Shows each of our nodes the summary that the server has for the graph that is open.
// This only listens and asks. It replaces no function of the front end's, so a fault here cannot reach Run.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addBox, boxOf, guarded, STYLE } from "./box.js";
import { allNodes, digest } from "./graph.js";
import { graphsOf, remember, restoreTabs } from "./tabs.js";

// An edit, a prompt's start, a node's report, and a prompt's end or a reconnection.
const OCCASIONS = ["graphChanged", "execution_start", "h3-packs.summary", "status"];
const PAUSE = 50; // milliseconds, in which several occasions become one request

const queueing = new Map(); // the graph of each press of Run whose prompts are on their way, by its request id

const openTab = () => app.extensionManager.workflow.activeWorkflow ?? app;
const ourNodes = () => allNodes(app.rootGraph).filter(boxOf);

async function post(route, request) {
  const response = await api.fetchApi(route, { method: "POST", body: JSON.stringify(request) });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

let [timer, asked] = [0, 0];

async function ask(number) {
  const [nodes, tab] = [ourNodes(), openTab()];
  if (!nodes.length) return;
  for (const node of nodes) guarded(() => boxOf(node).mount())();
  const graph = digest(app.rootGraph);
  const shown = await post("/h3-packs/shown", { graph, earlier: graphsOf(tab, graph) });
  if (number !== asked) return; // the graph has changed since, and a later answer is on its way
  if (tab !== openTab()) return refresh();
  if (Object.values(shown).some((said) => said.current)) remember(tab, graph);
  for (const node of nodes) {
    // A node that was just added may have the id of one that was removed.
    const isSame = shown[node.id]?.type === node.comfyClass && node.inputs.some((input) => input.link != null);
    boxOf(node).show(isSame ? shown[node.id] : undefined);
  }
}

function refresh() {
  const number = ++asked;
  clearTimeout(timer);
  timer = setTimeout(guarded(ask), PAUSE, number);
}

function beforeQueueing({ detail }) {
  if (!ourNodes().length) return;
  const [tab, graph] = [openTab(), digest(app.rootGraph)];
  queueing.set(detail.requestId, graph);
  remember(tab, graph);
}

/** Tell the server which graph the new prompts came from. */
async function afterQueueing({ detail }) {
  const graph = queueing.get(detail.requestId);
  if (!queueing.delete(detail.requestId)) return;
  await post("/h3-packs/queued", { client: api.clientId, graph, count: detail.batchCount });
  refresh();
}

// The front end catches what these throw.
app.registerExtension({
  name: "h3-packs.summary",
  init: restoreTabs,
  setup() {
    document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
    for (const occasion of OCCASIONS) api.addEventListener(occasion, refresh);
    api.addEventListener("promptQueueing", guarded(beforeQueueing));
    api.addEventListener("promptQueued", guarded(afterQueueing));
  },
  nodeCreated(node) {
    if (node.comfyClass?.startsWith("H3Packs")) addBox(node);
  },
  afterConfigureGraph: refresh,
  afterLoadGraph: refresh,
});
