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

/** If `node` covers others, move them down, and with them all that lies below them, so that nothing gets covered. */
export function pushDown(node) {
  const moved = new Set(nodesBelow(node));
  const overlap = bottom(node) - Math.min(...[...moved].map(top));
  if (overlap <= 0) return;
  for (const other of moved) nodesBelow(other).forEach((lower) => moved.add(lower));
  for (const other of moved) other.pos = [other.pos[0], other.pos[1] + overlap + GAP];
}
