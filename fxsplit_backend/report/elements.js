// Makes elements, and lets the keyboard move among them.
// Strings from the model reach the page only as text nodes.

const ARROWS = {ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1};

const $ = id => document.getElementById(id);
const count = number => number.toLocaleString("en");
const hasFocus = element => element.contains(document.activeElement);

function make(tag, properties, ...children) {
  const {style = {}, colour, ...rest} = properties;
  const element = Object.assign(document.createElement(tag), {...(tag === "button" && {tabIndex: -1}), ...rest});
  Object.assign(element.style, style);
  if (colour) element.style.setProperty("--colour", colour);
  element.append(...children.filter(child => child !== undefined && child !== null));
  return element;
}

// Makes `items` one stop of the Tab key, with the arrow keys moving inside it. `before` is given the next item.
function rove(items, before = () => {}) {
  let stop = items[0];
  items.forEach((item, i) => {
    item.tabIndex = i ? -1 : 0;
    item.onfocus = () => { stop.tabIndex = -1; stop = item; stop.tabIndex = 0; };
    item.onkeydown = event => {
      const next = items[{Home: 0, End: items.length - 1}[event.key] ?? i + arrowOf(event)];
      if (!next) return;
      event.preventDefault();
      before(next);
      next.focus({preventScroll: true});
      next.scrollIntoView({block: "nearest"});
    };
  });
}

// With Alt or Meta, an arrow is the browser's Back or Forward.
const arrowOf = event => event.altKey || event.metaKey ? undefined : ARROWS[event.key];
