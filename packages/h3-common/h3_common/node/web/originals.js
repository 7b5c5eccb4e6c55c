// Brings nodes that an early release of an original pack saved up to that pack's last layout, before they are replaced.
// The front end knows one layout for each node that it replaces, and carries widget values over by their position.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

let originals = {}; // by node id, for the packs that are not installed: { defaults, layouts, spellings }

function update(saved, { defaults, layouts, spellings }) {
  const values = saved.widgets_values;
  const layout = layouts.find((names) => names.length === values?.length);
  if (layout) {
    saved.widgets_values = defaults.map(([name, value]) => (layout.includes(name) ? values[layout.indexOf(name)] : value));
  }
  for (const input of saved.inputs ?? []) {
    if (!Object.hasOwn(spellings, input.name)) continue;
    input.name = spellings[input.name];
    if (input.widget) input.widget.name = input.name;
  }
}

app.registerExtension({
  name: "h3-packs.originals",
  async init() {
    originals = await (await api.fetchApi("/h3-packs/originals")).json();
  },
  beforeConfigureGraph(workflow) {
    const graphs = [workflow];
    for (const graph of graphs) {
      graphs.push(...(graph.definitions?.subgraphs ?? []));
      for (const saved of graph.nodes ?? []) {
        if (Object.hasOwn(originals, saved.type)) update(saved, originals[saved.type]);
      }
    }
  },
});
