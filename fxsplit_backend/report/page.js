// Draws the rows of the graph that are in view, and nothing else, so the size of a graph costs no time.

const MOST_RIBBON_PARTS = 400;
const LONGEST_EDGE = 60 * STEP.y;  // A longer edge is drawn only for the chosen node.

const drawings = JSON.parse($("data").textContent);
drawings.forEach(link);
const SEARCHED = drawings.flatMap(drawing => drawing.nodes).filter(node => node.kind === "call" || node.kind === "break");
const CALLS = SEARCHED.filter(node => node.kind === "call").length;
const PLACES = new Set(drawings.flatMap(drawing => drawing.places).map(place => place.toLowerCase()));
const state = {drawing: null, chosen: null, matches: [], matched: new Set(), listedFrom: null};

const pixels = sizes => Object.fromEntries(Object.entries(sizes).map(([key, size]) => [key, `${size}px`]));
const label = node => node.op?.replace(/^(aten|operator)\./, "").replace(/\.default$/, "") ?? node.name;
const brief = value => value.replace(/float(?=\d)/g, "f").replace(/int(?=\d)/g, "i").replaceAll(" ", "");

function show(drawing) {
  if (state.drawing !== drawing) {
    state.drawing = drawing;
    $("drawing").value = drawings.indexOf(drawing);
    $("viewport").scrollTop = 0;
    drawRibbon(drawing.groups.filter(group => group.nodes[0].kind !== "input"));
  }
  const width = $("viewport").clientWidth;
  if (drawing.width !== width) layOut(drawing, width);
  Object.assign($("canvas").style, pixels({height: drawing.height}));
}

// A part is named if it is large, or the first of its colour.
function drawRibbon(groups) {
  const total = groups.reduce((sum, group) => sum + group.nodes.length, 0);
  const stride = Math.ceil(groups.length / MOST_RIBBON_PARTS) | 1;  // Odd, as colours alternate.
  const firsts = new Set([...Map.groupBy(groups, group => group.colourIndex).values()].map(([first]) => first));
  const parts = groups.filter((_, i) => i % stride === 0).map(group => make("button", {
    colour: group.colour,
    title: `${group.name} ${group.caption}`,
    style: {flex: `${group.nodes.length + total / 120} 1 0`},
    onclick() { choose(group.nodes[0]); $("viewport").scrollTop = group.y; describeGroup(group); },
  }, firsts.has(group) || group.nodes.length > total / 9 ? group.name : null));
  $("ribbon").replaceChildren(...parts);
  rove(parts);
}

function draw() {
  const {drawing, chosen} = state;
  const top = $("viewport").scrollTop - 2 * STEP.y;
  const height = Math.min($("viewport").clientHeight + 4 * STEP.y, drawing.height - top);
  const rowsNear = reach => drawing.rows.filter(row => row.y > top - reach && row.y < top + height + reach);
  if (hasFocus($("canvas"))) $("viewport").focus({preventScroll: true});
  const bands = drawing.groups.filter(group => group.y < top + height && group.y + group.height > top);
  $("bands").replaceChildren(...bands.map(group => make(
    "div", {className: "band", colour: group.colour, style: pixels({top: group.y, height: group.height})},
    make("button", {onclick: () => describeGroup(group)}, make("span", {}, make("b", {}, group.name), group.caption)),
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

// With no node, nothing is chosen.
function choose(node, {scroll = true} = {}) {
  state.chosen = node;
  followInResults();
  if (node) describeNode(node); else describeNothing();
  show(node?.drawing ?? state.drawing);
  if (scroll && node?.group) $("viewport").scrollTop = node.y - ($("viewport").clientHeight - NODE.height) / 2;
  draw();
}

const reveal = () => $("explorer").scrollIntoView({block: "nearest"});

function showThePicked() {
  const drawing = drawings[$("drawing").value];
  if (drawing === state.drawing) return;
  show(drawing);
  choose(state.matches.find(node => node.drawing === drawing));
}

$("drawing").append(...drawings.map((drawing, value) => make("option", {value}, drawing.title)));
$("drawing").onchange = showThePicked;
window.onpageshow = showThePicked;  // After Back, the browser sets the picker with no event.
$("viewport").onscroll = draw;
$("viewport").onkeydown = event => {
  if (!arrowOf(event)) return;
  event.preventDefault();
  const nodes = state.drawing.rows.flatMap(row => row.nodes);
  const next = nodes[Math.max(nodes.indexOf(state.chosen) + arrowOf(event), 0)];
  if (next) choose(next);
  reveal();
};
// Another width moves every node, so the one in the middle of the view is kept there.
new ResizeObserver(() => {
  const {drawing, chosen} = state, viewport = $("viewport");
  const top = viewport.scrollTop, isInView = node => node?.y >= top && node.y < top + state.height;
  const kept = isInView(chosen) ? chosen : top && drawing.rows.find(row => row.y >= top + state.height / 2)?.nodes[0];
  const isNew = drawing.width !== viewport.clientWidth;
  show(drawing);
  if (isNew && kept) viewport.scrollTop = kept.y - (viewport.clientHeight - NODE.height) / 2;
  state.height = viewport.clientHeight;
  draw();
}).observe($("viewport"));
$("search").oninput = search;
$("search").onkeydown = event => {
  if (event.key === "Enter") stepThroughResults(event.shiftKey ? -1 : 1);
  else if (event.key === "ArrowDown") $("results").querySelector("[tabindex='0']")?.focus();
  else return;
  event.preventDefault();
};
$("results").onkeydown = event => {
  if (!arrowOf(event)) return;
  event.preventDefault();
  stepThroughResults(arrowOf(event));
};
setUpTables(selectRow);
show(drawings[0]);
search();
