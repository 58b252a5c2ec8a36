// Finds nodes, and lists them.

const MOST_RESULTS = 100;

// What a word may match. A match in an earlier field is listed first.
const FIELDS = [
  node => node.op,
  node => node.module,
  node => `${node.name} ${node.group?.name ?? ""}`,
  node => node.source && `${node.source.source} ${node.source.code}`,
  node => node.alert,
  node => node.value,
];

// A word matches whole: "layer.1" is not in "layer.10", nor "attn.q" in "attn.q_proj". `*` stands for anything.
function patternOf(word) {
  const inner = word.includes(".") ? "\\w" : "[^\\W_]";
  const parts = word.split(/\*+/).map(part => part.replace(/[^\w]/g, "\\$&"));
  const [before, after] = [/^\w/.test(word) ? `(?<!${inner})` : "", /\w$/.test(word) ? `(?!${inner})` : ""];
  return new RegExp(before + parts.join("\\S*") + after);
}

// Returns a function that gives a node's rank for the word, or -1. A place's name finds just what runs there,
// though the reasons of what does not run there name it too.
function rankerOf(word) {
  if (PLACES.has(word)) return node => node.group?.place?.toLowerCase() === word ? 0 : -1;
  const pattern = patternOf(word);
  return node => (node.fields ??= FIELDS.map(field => field(node)?.toLowerCase() ?? "")).findIndex(text => pattern.test(text));
}

function ranked(nodes, rankOf) {
  const pairs = nodes.map(node => [rankOf(node), node]).filter(([rank]) => rank >= 0);
  return pairs.sort(([a], [b]) => a - b).map(([, node]) => node);
}

// With no words, it lists what is on the host and the graph breaks, and first those that are to blame.
function search() {
  const rankers = $("search").value.toLowerCase().split(/\s+/).filter(Boolean).map(rankerOf);
  if (!rankers.length) {
    const isToBlame = node => node.alert && !node.cause;
    const matches = ranked(SEARCHED, node => node.group?.isHost ? +!isToBlame(node) : -1);
    list(matches, matches.length ? `On the host: ${tally(matches)}.` : "", false);
    return;
  }
  const matches = ranked(SEARCHED, node => {
    const ranks = rankers.map(rankOf => rankOf(node));
    return ranks.includes(-1) ? -1 : ranks.reduce((sum, rank) => sum + rank);
  });
  const advice = matches.length ? "Enter goes to the next." : "Words match whole; * stands for a part of one.";
  list(matches, `${tally(matches)} match. ${advice}`);
}

// A graph break is drawn as a node, but is not one.
function tally(matches) {
  const breaks = matches.filter(node => node.kind === "break").length;
  const nodes = `${count(matches.length - breaks)} of ${count(CALLS)} nodes`;
  return breaks ? `${nodes} and ${count(breaks)} graph break${breaks > 1 ? "s" : ""}` : nodes;
}

// Shows the first of `matches`, under a `sentence` about them.
function list(matches, sentence, areMarked = true) {
  Object.assign(state, {matches, matched: new Set(areMarked ? matches : []), listedFrom: null});
  $("found").textContent = sentence;
  listFrom(0);
  choose(matches[0]);
}

function listFrom(start) {
  if (state.listedFrom === start) return;
  state.listedFrom = start;
  const {matches} = state;
  const end = Math.min(start + MOST_RESULTS, matches.length);
  const rows = matches.slice(start, end).map(node => make(
    "button", {colour: node.group?.colour ?? "var(--line)", onclick() { choose(node); reveal(); }},
    make("b", {}, label(node)), ` ${node.module || node.source?.source || node.name}`,
  ));
  if (matches.length > MOST_RESULTS) {
    rows.push(make(
      "button", {colour: "var(--line)", onclick: () => choose(matches[end % matches.length])},
      `These are ${count(start + 1)} to ${count(end)}. Show the ${end < matches.length ? "next" : "first"}.`,
    ));
  }
  $("results").replaceChildren(...rows);
  $("results").scrollTop = 0;
}

// Brings the chosen node's row into view, and makes it the list's stop of the Tab key.
function followInResults() {
  const results = $("results"), hadFocus = hasFocus(results), index = state.matches.indexOf(state.chosen);
  if (index >= 0) listFrom(index - index % MOST_RESULTS);
  const rows = [...results.children], chosen = rows[index % MOST_RESULTS];
  for (const row of rows) {
    row.classList.toggle("chosen", row === chosen);
    row.tabIndex = row === (chosen ?? rows[0]) ? 0 : -1;
  }
  if (!chosen) return;
  // scrollIntoView would move the page too.
  const lowest = chosen.offsetTop + chosen.offsetHeight - results.clientHeight;
  results.scrollTop = Math.min(Math.max(results.scrollTop, lowest), chosen.offsetTop);
  if (hadFocus) chosen.focus({preventScroll: true});
}

function stepThroughResults(step) {
  const {matches, chosen} = state, index = matches.indexOf(chosen);
  if (matches.length) choose(matches.at(index < 0 ? Math.min(step, 0) : (index + step) % matches.length));
  reveal();
}

function selectRow(row) {
  $("search").value = row.dataset.search ?? "";
  if (row.dataset.search) {
    search();
  } else {
    const nodes = JSON.parse(row.dataset.nodes).map(([index, name]) => drawings[index]?.byName.get(name)).filter(Boolean);
    list(nodes, `${tally(nodes)} belong to that row.`);
    const group = nodes[0]?.group;
    if (group?.nodes.length === nodes.length && nodes.length > 1 && nodes.every(node => node.group === group)) describeGroup(group);
  }
  reveal();
  $("viewport").focus({preventScroll: true});
}
