// Lists our nodes with their first search words after their names. The front end ranks a match in a name first, and one
// in the search words only by popularity: "sage" would find 46 nodes for images before the one that runs Sage.
import { app } from "../../scripts/app.js";

const LISTED_WORDS = 3;
const titles = new Map(); // by the name in the list

app.registerExtension({
  name: "h3-packs.search",
  beforeRegisterVueAppNodeDefs(definitions) {
    for (const [index, { name, display_name: title, search_aliases: words }] of definitions.entries()) {
      if (!name.startsWith("H3Packs") || !words?.length) continue;
      const listed = `${title} (${words.slice(0, LISTED_WORDS).join(", ")})`;
      definitions[index] = { ...definitions[index], display_name: listed };
      titles.set(listed, title);
    }
  },
  nodeCreated(node) {
    if (titles.has(node.title)) node.title = titles.get(node.title);
  },
});
