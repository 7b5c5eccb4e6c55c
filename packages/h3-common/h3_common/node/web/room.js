// Keeps a node that grows for its summary off the nodes below it.

const GAP = 10; // pixels

const top = (node) => node.pos[1] - LiteGraph.NODE_TITLE_HEIGHT;
const bottom = (node) => node.pos[1] + (node.collapsed ? 0 : node.size[1]);
const right = (node) => node.pos[0] + (node.collapsed ? node.width : node.size[0]);

function nodesBelow(node) {
  const inColumn = (other) => other.pos[0] < right(node) && node.pos[0] < right(other);
  return (node.graph?.nodes ?? []).filter((other) => other.pos[1] > node.pos[1] && inColumn(other));
}

/** How tall `node` can be before it reaches another. */
export const roomFor = (node) => Math.min(...nodesBelow(node).map(top)) - node.pos[1];

/** If `node` covers others, move them down, and with them all that lies lower, so that nothing else gets covered. */
export function pushDown(node) {
  const highest = Math.min(...nodesBelow(node).map(top));
  if (highest >= bottom(node)) return;
  const shift = bottom(node) + GAP - highest;
  for (const other of node.graph.nodes) if (top(other) >= highest) other.pos = [other.pos[0], other.pos[1] + shift];
}
