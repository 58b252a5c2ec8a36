// Describes a node or a group, beside the graph.

const MOST_LINKS = 24;

// A link that is followed is replaced, so the focus goes to the details as a whole.
function showDetails(...parts) {
  const hadFocus = hasFocus($("details"));
  $("details").replaceChildren(...parts.filter(Boolean));
  $("details").scrollTop = 0;
  rove([...$("details").querySelectorAll("button")]);
  if (hadFocus) $("details").focus({preventScroll: true});
}

function factList(facts) {
  const given = facts.filter(([, value]) => value);
  return make("dl", {}, ...given.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]));
}

const linkTo = (node, text = node.name) => make("button", {onclick: () => choose(node)}, text);

function links(items, link = node => linkTo(node)) {
  const more = items.length > MOST_LINKS ? `and ${count(items.length - MOST_LINKS)} more` : null;
  return items.length && make("span", {}, ...items.slice(0, MOST_LINKS).flatMap(item => [link(item), " "]), more);
}

function describeNothing() {
  showDetails(make("p", {}, "Click a node, or use the arrow keys, for its source line, module and details."));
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
  const operators = [...Map.groupBy(group.nodes, label)];
  showDetails(
    make("h3", {}, group.name), make("p", {}, group.caption),
    factList([
      ...Object.entries(group.facts),
      ["layers", links(modulesOf(group), ({node, text}) => linkTo(node, text))],
      [group.nodes[0].op ? "operators" : "nodes", links(operators, ([name, nodes]) =>
        linkTo(nodes[0], nodes.length > 1 ? `${count(nodes.length)} \u00d7 ${name}` : name))],
    ]),
  );
}

const pathsOf = node => node.module ? node.module.split(".").map((_, i, parts) => parts.slice(0, i + 1).join(".")) : [];

// The outermost modules that lie wholly in the group, each with its first node. Numbered neighbours are one
// entry. A module that reaches into other groups is named only if none of its own modules is.
function modulesOf(group) {
  const shared = new Set(group.nodes[0].drawing.nodes.filter(node => node.group !== group).flatMap(pathsOf));
  const found = Map.groupBy(
    group.nodes.filter(node => node.module), node => pathsOf(node).find(path => !shared.has(path)) ?? node.module,
  );
  const parents = new Set([...found.keys()].flatMap(module => pathsOf({module}).slice(0, -1)));
  const entries = [];
  for (const [path, [node]] of found) {
    if (parents.has(path)) continue;
    const [, stem, number] = !shared.has(path) && path.match(/^(.*\.|)(\d+)$/) || [];
    const run = entries.at(-1);
    if (number && run?.stem === stem && run.last === number - 1) {
      Object.assign(run, {last: +number, text: `${run.path} to ${number}`});
    } else {
      entries.push({node, path, stem, last: +number, text: shared.has(path) ? `part of ${path}` : path});
    }
  }
  return entries;
}
