// A digest of what decides a graph's result: its nodes, their values and their wires. Places, titles and the folding
// of nodes into subgraphs are left out.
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

/** Each node, with the subgraph nodes `around` it. Copies of a subgraph share their nodes, and each copy lists them. */
const placed = (graph, around = []) =>
  [...graph.nodes]
    .sort((one, other) => one.id - other.id)
    .flatMap((node) => [{ node, around }, ...(node.subgraph ? placed(node.subgraph, [...around, node]) : [])]);

const pathOf = ({ node, around }) => [...around, node].map((each) => each.id).join(":");

/** What reaches an input, through the edges of subgraphs: a node's output, or a widget of a subgraph node. */
function feed({ node, around }, input) {
  const link = node.graph.links.get(input?.link);
  if (link) return follow(node.graph, around, link);
  return input && node.subgraph ? { widget: node.getWidgetFromSlot(input) } : {};
}

function follow(graph, around, link) {
  if (link.originIsIoNode) {
    const [node, name] = [around.at(-1), graph.inputs[link.origin_slot]?.name];
    return feed({ node, around: around.slice(0, -1) }, inputOf(node, name));
  }
  const node = graph.getNodeById(link.origin_id);
  if (!node?.subgraph) return node ? { origin: pathOf({ node, around }), slot: link.origin_slot } : {};
  const [inner] = node.subgraph.outputs[link.origin_slot]?.getLinks() ?? [];
  return inner ? follow(node.subgraph, [...around, node], inner) : {};
}

const inputOf = (node, name) => node.inputs?.find((input) => (input.widget?.name ?? input.name) === name);

/** What a subgraph node only hands on counts at the node inside that gets it. */
const isOwn = (node, { name }) => !node.subgraph?.inputs.some((input) => input.name === name);

/** Those that the user sets. A seed that changes by itself at each Run is not among them. */
function values(place) {
  const { node } = place;
  const isSent = (widget) => (node.subgraph ? widget.options?.serialize : widget.serialize) !== false;
  return (SHOWS.test(node.type) ? [] : (node.widgets ?? []))
    .filter((widget) => isOwn(node, widget) && isSent(widget) && !SHOWS.test(widget.name) && !rolls(widget))
    .flatMap((widget) => {
      const { origin, widget: outer } = feed(place, inputOf(node, widget.name));
      return origin || (outer && rolls(outer)) ? [] : [`${widget.name} ${JSON.stringify((outer ?? widget).value)}`];
    });
}

/** A line for each wire, and for each node on a wire and each of its values, so that a note counts for nothing. */
function lines(graph) {
  const [places, names, copies] = [placed(graph), new Map(), {}];
  for (const place of places) {
    const { id } = place.node;
    names.set(pathOf(place), `${id}/${(copies[id] = (copies[id] ?? 0) + 1)}`);
  }
  const wires = places.flatMap((place) =>
    (place.node.inputs ?? [])
      .filter((input) => isOwn(place.node, input))
      .map((input) => ({ ...feed(place, input), target: pathOf(place), input: input.name }))
      .filter((wire) => wire.origin),
  );
  const wired = new Set(wires.flatMap(({ origin, target }) => [origin, target]));
  const describe = (place) => {
    const { node, around } = place;
    if (node.subgraph) return values(place);
    const mode = [...around, node].find((each) => each.mode)?.mode ?? 0; // such as bypassed
    return wired.has(pathOf(place)) ? [`${node.type} ${mode}`, ...values(place)] : [];
  };
  return [
    ...wires.map(({ origin, slot, target, input }) => `${names.get(origin)} ${slot} ${names.get(target)} ${input}`),
    ...places.flatMap((place) => describe(place).map((line) => `${names.get(pathOf(place))} ${line}`)),
  ];
}

/** Not through crypto.subtle, which a page served over plain HTTP from another machine lacks. */
export function digest(graph) {
  const bytes = new TextEncoder().encode(lines(graph).sort().join("\n"));
  return bytes.reduce((sum, byte) => (sum * 257 + byte) % PRIME, 0).toString(36);
}
