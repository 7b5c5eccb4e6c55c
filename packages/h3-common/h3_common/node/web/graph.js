// A digest of what decides a graph's result: its nodes, their values and their wires. Places and titles are left out.
// It is not made from app.graphToPrompt(), which would take a webcam's picture, end a recording, upload a painting and
// roll each {a|b} in a text, at every edit.

const ROLLING = ["randomize", "increment", "increment-wrap", "decrement"]; // modes of "control after generate"
const SHOWS = /show|preview/i; // nodes and widgets that keep a result among their values
const PRIME = 2 ** 44 - 17; // small enough that the arithmetic below is exact

/** The nodes of `graph` and of its subgraphs, each once. */
export const allNodes = (graph) => [
  ...new Set(graph.nodes.flatMap((node) => [node, ...(node.subgraph ? allNodes(node.subgraph) : [])])),
];

const rolls = (widget) => widget.linkedWidgets?.some((control) => ROLLING.includes(control.value));

/** Those that the user sets. A seed that changes by itself at each Run is not among them. */
function values(node) {
  if (SHOWS.test(node.type)) return [];
  // A subgraph node shows values of the nodes inside it, under their names, and they roll if those do.
  const inner = node.subgraph ? allNodes(node.subgraph).flatMap((other) => other.widgets ?? []) : [];
  const isWired = (widget) => node.inputs?.some((input) => input.widget?.name === widget.name && input.link != null);
  const rollsInside = (widget) => inner.some((other) => other.name === widget.name.replace(/_\d+$/, "") && rolls(other));
  return (node.widgets ?? [])
    .filter((widget) => (node.subgraph || widget.serialize !== false) && !SHOWS.test(widget.name))
    .filter((widget) => !isWired(widget) && !rolls(widget) && !rollsInside(widget))
    .map((widget) => [widget.name, widget.value]);
}

/** A line for each wire and for each node on a wire, so that a note counts for nothing. */
function lines(graph) {
  const links = [...graph.links.values()];
  const wired = new Set(links.flatMap((link) => [String(link.origin_id), String(link.target_id)]));
  const input = (link) => graph.getNodeById(link.target_id)?.inputs[link.target_slot]?.name ?? link.target_slot;
  const nodes = graph.nodes.filter((node) => wired.has(String(node.id)));
  return [
    ...links.map((link) => `${link.origin_id} ${link.origin_slot} ${link.target_id} ${input(link)}`),
    ...nodes.map((node) => `${node.id} ${node.type} ${node.mode} ${JSON.stringify(values(node))}`),
    ...nodes.flatMap((node) => (node.subgraph ? lines(node.subgraph) : [])),
  ];
}

/** Not through crypto.subtle, which a page served over plain HTTP from another machine lacks. */
export function digest(graph) {
  const bytes = new TextEncoder().encode(lines(graph).sort().join("\n"));
  return bytes.reduce((sum, byte) => (sum * 257 + byte) % PRIME, 0).toString(36);
}
