// The digests of the graphs that have run in each of the front end's tabs, so that their summaries can be shown dimmed.
// A workflow's id would not do for a tab, because copies of a template share it.

const STORED = "h3-packs.tabs";
const MOST = 64; // graphs that a tab remembers, and tabs that outlast a reload

const known = new WeakMap(); // by tab: { path, open, ran }
let beforeReload = []; // the same, of the tabs that have not been looked at since

/** Those that ran in `tab`, which now has the graph `open`. After a reload, a tab is known by its path and its graph. */
export function graphsOf(tab, open) {
  const { path } = tab;
  const { ran } = known.get(tab) ?? beforeReload.find((old) => old.path === path && old.open === open) ?? { ran: [] };
  beforeReload = beforeReload.filter((old) => old.path !== path);
  known.set(tab, { path, open, ran });
  return ran;
}

export function remember(tab, graph) {
  const others = graphsOf(tab, graph).filter((other) => other !== graph);
  known.get(tab).ran = [...others, graph].slice(-MOST);
}

export function restoreTabs(app) {
  window.addEventListener("pagehide", () => {
    const open = app.extensionManager.workflow.openWorkflows.flatMap((tab) => known.get(tab) ?? []);
    sessionStorage.setItem(STORED, JSON.stringify([...open, ...beforeReload].slice(0, MOST)));
  });
  beforeReload = JSON.parse(sessionStorage.getItem(STORED)) ?? [];
}
