// Places a drawing's nodes in rows, group under group, in time linear in nodes and edges.

const NODE = {width: 150, height: 34};
const STEP = {x: 162, y: 50};
const BAND_LABEL = 30;
const PALETTE = ["#2b6fd4", "#12897a", "#8a53c9", "#b8407e", "#6d8413", "#1287ad", "#96652a", "#5560b8"];

// Links a drawing's nodes to each other and to their groups. Weights are not drawn.
function link(drawing) {
  const byName = drawing.byName = new Map(drawing.nodes.map(node => [node.name, node]));
  const own = (table, name) => Object.hasOwn(table, name) ? table[name] : undefined;
  drawing.nodes.forEach((node, index) => Object.assign(node, {
    drawing, index, users: [],
    source: drawing.sources[node.source_index],
    alert: own(drawing.alerts, node.name),
    facts: own(drawing.facts, node.name) ?? {},
    cause: byName.get(own(drawing.causes, node.name)),
  }));
  for (const node of drawing.nodes) {
    node.inputs = node.inputs.map(name => byName.get(name)).filter(Boolean);
    for (const input of node.inputs) input.users.push(node);
  }
  drawing.groups.forEach((group, position) => {
    group.colourIndex = group.colour ?? position;
    group.isHost = group.colourIndex < 0;
    group.colour = group.isHost ? "var(--host)" : PALETTE[group.colourIndex % PALETTE.length];
    group.nodes = group.nodes.map(name => byName.get(name)).filter(Boolean);
    group.nodes.sort((a, b) => a.index - b.index);
    for (const node of group.nodes) node.group = group;
  });
  const inputs = drawing.nodes.filter(node => node.kind === "input" && !node.group && node.users.length);
  if (inputs.length) {
    const group = {name: "inputs", caption: "", nodes: inputs, colour: "#7b8595", facts: {}};
    for (const node of inputs) node.group = group;
    drawing.groups.unshift(group);
  }
  drawing.groups = drawing.groups.filter(group => group.nodes.length);
}

// A node goes under its inputs. One that starts from weights alone floats just above its first user.
function layersOf(group) {
  const inside = nodes => nodes.filter(node => node.group === group);
  for (const node of group.nodes) {
    node.floats = inside(node.users).length > 0 && node.inputs.every(input => !input.group || input.floats);
    node.depth = inside(node.inputs).reduce((depth, input) => Math.max(depth, input.depth + 1), 0);
  }
  for (const node of group.nodes.toReversed()) {
    if (node.floats) node.depth = inside(node.users).reduce((depth, user) => Math.min(depth, user.depth - 1), Infinity);
  }
  const layers = [];
  for (const node of group.nodes) (layers[node.depth] ??= []).push(node);
  return layers.filter(Boolean);
}

// Each node as near under its inputs as its neighbours allow, drifting back to the middle.
function placeRow(row, columns) {
  const anchored = row.filter(node => !node.floats).length || row.length;
  const wanted = row.slice(0, anchored).reduce((sum, node) => sum + node.wanted, 0) / anchored;
  const middle = (columns - 1) / 2;
  const centre = middle + Math.trunc((wanted - middle) * 1.5) / 2;
  const first = Math.max(0, Math.min(centre - (anchored - 1) / 2, columns - row.length));
  row.forEach((node, offset) => { node.column = first + offset; });
}

function layOut(drawing, width) {
  const columns = Math.max(2, Math.floor((width - 30) / STEP.x));
  const left = Math.max(15, (width - columns * STEP.x + STEP.x - NODE.width) / 2);
  drawing.rows = [];
  let y = 0;
  for (const group of drawing.groups) {
    group.y = y;
    y += BAND_LABEL;
    for (const layer of layersOf(group)) {
      for (const node of layer) {
        const near = node.inputs.filter(input => input.group && !input.floats && y - input.y < 3 * STEP.y);
        node.wanted = near.length ? near.reduce((sum, input) => sum + input.column, 0) / near.length : (columns - 1) / 2;
      }
      layer.sort((a, b) => a.floats - b.floats || a.wanted - b.wanted);
      for (let start = 0; start < layer.length; start += columns) {
        const row = layer.slice(start, start + columns);
        placeRow(row, columns);
        for (const node of row) Object.assign(node, {x: left + node.column * STEP.x, y});
        drawing.rows.push({y, nodes: row});
        y += STEP.y;
      }
    }
    group.height = y - group.y;
  }
  Object.assign(drawing, {width, height: y});
}

// An edge that passes other rows swings out to one side of them.
function edgePath(from, to, top) {
  const [x1, y1] = [from.x + NODE.width / 2, from.y + NODE.height - top];
  const [x2, y2] = [to.x + NODE.width / 2, to.y - top];
  const gap = y2 - y1;
  if (gap > 0 && gap < STEP.y) return `M${x1} ${y1}C${x1} ${y1 + gap * .7} ${x2} ${y2 - gap * .7} ${x2} ${y2}`;
  const lane = Math.max(8, Math.min(from.x, to.x) - 6 - Math.min(90, Math.abs(gap) / 14));
  const [ya, yb] = [y1 - NODE.height / 2, y2 + NODE.height / 2];
  const turn = Math.sign(gap) * 24;
  return `M${from.x} ${ya}Q${lane} ${ya} ${lane} ${ya + turn}V${yb - turn}Q${lane} ${yb} ${to.x} ${yb}`;
}
