// Shows the rows that are in view, and nothing else, so the size of a graph costs no time.
// Strings from the model reach the page only as text nodes.

const MOST_RESULTS = 100;
const MOST_LINKS = 24;
const ARROWS = {ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1};
const MOST_RIBBON_PARTS = 400;
const LONGEST_EDGE = 60 * STEP.y;  // A longer edge is drawn only for the chosen node.

const $ = id => document.getElementById(id);
const drawings = JSON.parse($("data").textContent);
const state = {drawing: null, chosen: null, matches: [], matched: new Set()};

function make(tag, properties, ...children) {
  const {style = {}, colour, ...rest} = properties;
  const element = Object.assign(document.createElement(tag), rest);
  // The graph, each table and the details are one stop of the Tab key each. Arrows move inside them.
  if (tag === "button") element.tabIndex = -1;
  Object.assign(element.style, style);
  if (colour) element.style.setProperty("--colour", colour);
  element.append(...children.filter(child => child !== undefined && child !== null));
  return element;
}

const pixels = sizes => Object.fromEntries(Object.entries(sizes).map(([key, size]) => [key, `${size}px`]));
const label = node => node.op?.replace(/^(aten|operator)\./, "").replace(/\.default$/, "") ?? node.name;
const brief = value => value.replace(/float(?=\d)/g, "f").replace(/int(?=\d)/g, "i").replaceAll(" ", "");
const count = number => number.toLocaleString("en");

function show(drawing) {
  const width = $("viewport").clientWidth;
  if (drawing.width !== width) layOut(drawing, width);
  Object.assign($("canvas").style, pixels({height: drawing.height}));
  if (state.drawing === drawing) return;
  state.drawing = drawing;
  $("drawing").value = drawings.indexOf(drawing);
  $("viewport").scrollTop = 0;
  drawRibbon(drawing.groups.filter(group => group.nodes[0].kind !== "input"));
}

function drawRibbon(groups) {
  const total = groups.reduce((sum, group) => sum + group.nodes.length, 0);
  const stride = Math.ceil(groups.length / MOST_RIBBON_PARTS) | 1;  // Odd, as colours alternate.
  $("ribbon").replaceChildren(...groups.filter((_, i) => i % stride === 0).map(group => make("button", {
    colour: group.colour,
    title: `${group.name} ${group.caption}`,
    style: {flex: `${group.nodes.length + total / 120} 1 0`},
    onclick() { $("viewport").scrollTop = group.y; describeGroup(group); },
  }, group.nodes.length > total / 9 ? group.name : "")));
}

function draw() {
  const {drawing, chosen} = state;
  const top = $("viewport").scrollTop - 2 * STEP.y;
  const height = Math.min($("viewport").clientHeight + 4 * STEP.y, drawing.height - top);
  const rowsNear = reach => drawing.rows.filter(row => row.y > top - reach && row.y < top + height + reach);
  if ($("canvas").contains(document.activeElement)) $("viewport").focus({preventScroll: true});
  const bands = drawing.groups.filter(group => group.y < top + height && group.y + group.height > top);
  $("bands").replaceChildren(...bands.map(group => make(
    "div", {className: "band", colour: group.colour, style: pixels({top: group.y, height: group.height})},
    make("button", {onclick: () => describeGroup(group)}, make("b", {}, group.name), group.caption),
  )));
  $("nodes").replaceChildren(...rowsNear(0).flatMap(row => row.nodes).map(nodeBox));

  const crosses = (a, b) => a.group && b.group && Math.max(a.y, b.y) > top && Math.min(a.y, b.y) < top + height;
  const paths = {plain: [], chosen: []};
  for (const node of rowsNear(LONGEST_EDGE).flatMap(row => row.nodes)) {
    for (const input of node.inputs) {
      if (crosses(input, node) && node.y - input.y < LONGEST_EDGE) paths.plain.push(edgePath(input, node, top));
    }
  }
  if (chosen?.drawing === drawing) {
    const ends = [...chosen.inputs.map(input => [input, chosen]), ...chosen.users.map(user => [chosen, user])];
    paths.chosen = ends.filter(([a, b]) => crosses(a, b)).map(([a, b]) => edgePath(a, b, top));
  }
  Object.assign($("edges").style, pixels({top, height}));
  $("edges").replaceChildren(...Object.entries(paths).map(([kind, parts]) => {
    const path = document.createElementNS($("edges").namespaceURI, "path");
    path.setAttribute("class", kind);
    path.setAttribute("d", parts.join(""));
    return path;
  }));
}

function nodeBox(node) {
  const marks = {alert: node.alert && !node.cause, pulled: node.cause, match: state.matched.has(node), chosen: node === state.chosen};
  const box = make("button", {
    className: ["node", ...Object.keys(marks).filter(mark => marks[mark])].join(" "),
    colour: node.group.colour,
    title: [node.op ?? node.name, node.module].filter(Boolean).join("\n"),
    style: pixels({left: node.x, top: node.y, ...NODE}),
    onclick() { choose(node, {scroll: false}); reveal(); },
  }, make("span", {}, label(node)), make("small", {}, brief(node.value)));
  box.dataset.name = node.name;
  return box;
}

function choose(node, {scroll = true} = {}) {
  state.chosen = node;
  show(node.drawing);
  if (scroll && node.group) $("viewport").scrollTop = node.y - $("viewport").clientHeight / 2 + NODE.height;
  [...$("results").children].forEach((row, i) => row.classList.toggle("chosen", state.matches[i] === node));
  describeNode(node);
  draw();
}

const reveal = () => $("explorer").scrollIntoView({block: "nearest"});

function showDetails(...parts) {
  $("details").replaceChildren(...parts.filter(Boolean));
  $("details").scrollTop = 0;
  rove([...$("details").querySelectorAll("button")]);
}

function rove(items) {
  items.forEach((item, i) => {
    item.tabIndex = i ? -1 : 0;
    item.onkeydown = event => {
      if (event.key === "Enter" && item.tagName === "TR") item.click();
      const next = items[i + ARROWS[event.key]];
      if (!next) return;
      event.preventDefault();
      [item.tabIndex, next.tabIndex] = [-1, 0];
      next.focus();
    };
  });
}

function factList(facts) {
  const given = facts.filter(([, value]) => value);
  return make("dl", {}, ...given.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]));
}

const linkTo = (node, text = node.name) => make("button", {onclick: () => choose(node)}, text);

function links(nodes) {
  const more = nodes.length > MOST_LINKS ? `and ${count(nodes.length - MOST_LINKS)} more` : null;
  return nodes.length && make("span", {}, ...nodes.slice(0, MOST_LINKS).map(node => linkTo(node)), more);
}

function describeNode(node) {
  const chain = new Set([node]);
  for (let cause = node.cause; cause && chain.size <= MOST_LINKS && !chain.has(cause); cause = cause.cause) chain.add(cause);
  showDetails(
    make("h3", {}, node.op ?? node.name),
    node.alert && make("p", {className: "reason"}, node.alert),
    ...[...chain].slice(1).map(cause => make(
      "p", {className: "reason"}, "Because of ", linkTo(cause, cause.op), cause.alert && `\n${cause.alert}`,
    )),
    node.source && make("pre", {title: node.source.file}, make("b", {}, node.source.source), `\n${node.source.code}`),
    factList([
      ...Object.entries(node.facts),
      ["module", node.module],
      ["node", node.op ? node.name : node.kind],
      ["in", node.group && make("button", {onclick: () => describeGroup(node.group)}, node.group.name)],
      ["result", node.kind !== "break" && node.value],
      ["FLOPs", node.flops && count(node.flops)],
      ["inputs", links(node.inputs)],
      ["used by", links(node.users)],
      ["file", node.source?.file],
    ]),
  );
}

function describeGroup(group) {
  showDetails(
    make("h3", {}, group.name), make("p", {}, group.caption),
    factList([...Object.entries(group.facts), ["nodes", links(group.nodes)]]),
  );
}

const everyNode = () => drawings.flatMap(drawing => drawing.nodes);

// A word matches whole: "layer.1" is not in "layer.10", nor "attn.q" in "attn.q_proj". `*` stands for anything.
function patternOf(word) {
  const inner = word.includes(".") ? "\\w" : "[^\\W_]";
  const parts = word.split(/\*+/).map(part => part.replace(/[^\w]/g, "\\$&"));
  const [before, after] = [/^\w/.test(word) ? `(?<!${inner})` : "", /\w$/.test(word) ? `(?!${inner})` : ""];
  return new RegExp(before + parts.join("\\S*") + after);
}

function search() {
  const patterns = $("search").value.toLowerCase().split(/\s+/).filter(Boolean).map(patternOf);
  const nodes = everyNode().filter(node => node.kind === "call" || node.kind === "break");
  if (!patterns.length) {
    list(nodes.filter(node => node.alert && !node.cause), found => found && `Refused: ${found}.`, false);
    return;
  }
  const matches = nodes.filter(node => {
    node.text ??= [node.name, node.op, node.module, node.source?.source, node.source?.code, node.alert,
      node.value, node.group?.name].join(" ").toLowerCase();
    return patterns.every(pattern => pattern.test(node.text));
  });
  const advice = matches.length ? "Enter goes to the next." : "Words match whole; * stands for a part of one.";
  list(matches, found => `${found || `0 of ${count(CALLS)} nodes`} match. ${advice}`);
}

// Shows the first of `matches`. `say` is given how many they are, in words.
function list(matches, say, marked = true) {
  Object.assign(state, {matches, matched: new Set(marked ? matches : []), chosen: null});
  const shown = matches.length > MOST_RESULTS ? ` The first ${MOST_RESULTS} are listed.` : "";
  $("found").textContent = say(matches.length ? `${count(matches.length)} of ${count(CALLS)} nodes` : "") + shown;
  $("results").replaceChildren(...matches.slice(0, MOST_RESULTS).map(node => make(
    "button", {colour: node.group?.colour ?? "var(--line)", onclick: () => choose(node)},
    make("b", {}, label(node)), ` ${node.module ?? node.source?.source ?? node.name}`,
  )));
  if (matches.length) return choose(matches[0]);
  showDetails(make("p", {}, "Click a node, or use the arrow keys, for its source line, module and details."));
  draw();
}

function select(row) {
  $("search").value = row.dataset.search ?? "";
  if (row.dataset.search) {
    search();
  } else {
    const nodes = JSON.parse(row.dataset.nodes).map(([index, name]) => drawings[index]?.byName.get(name)).filter(Boolean);
    list(nodes, found => `${found || "No nodes"} belong to that row.`);
    const group = nodes[0]?.group;
    if (group?.nodes.length === nodes.length && nodes.length > 1 && nodes.every(node => node.group === group)) describeGroup(group);
  }
  reveal();
  $("viewport").focus({preventScroll: true});
}

drawings.forEach(link);
const CALLS = everyNode().filter(node => node.kind === "call").length;
$("drawing").append(...drawings.map((drawing, value) => make("option", {value}, drawing.title)));
$("drawing").onchange = () => { show(drawings[$("drawing").value]); draw(); };
$("viewport").onscroll = draw;
$("viewport").onkeydown = event => {
  if (!ARROWS[event.key]) return;
  event.preventDefault();
  const nodes = state.drawing.rows.flatMap(row => row.nodes);
  const next = nodes[Math.max(nodes.indexOf(state.chosen) + ARROWS[event.key], 0)];
  if (next) choose(next);
};
window.onresize = () => { show(state.drawing); draw(); };
$("search").oninput = search;
$("search").onkeydown = ({key, shiftKey}) => {
  const {matches, chosen} = state;
  if (key === "Enter" && matches.length) choose(matches.at((matches.indexOf(chosen) + (shiftKey ? -1 : 1)) % matches.length));
};
for (const body of document.querySelectorAll("tbody")) {
  const rows = [...body.querySelectorAll("tr[data-search], tr[data-nodes]")];
  for (const row of rows) row.onclick = () => select(row);
  rove(rows);
}
show(drawings[0]);
search();
