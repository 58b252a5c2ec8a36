// A long table shows its first rows, and a button for the rest. None scrolls by itself, which would hide them unsaid.

const FIRST_ROWS = {wide: 12, narrow: 4};

// `select` is given a row that leads to nodes, when it is clicked.
function setUpTable(section, select) {
  const rows = [...section.querySelectorAll("tbody tr")];
  const first = FIRST_ROWS[getComputedStyle(rows[0]).display === "table-row" ? "wide" : "narrow"];
  const rest = rows.length > first + 1 ? rows.slice(first) : [];
  const leading = select ? rows.filter(row => row.dataset.search || row.dataset.nodes) : [];
  const button = make("button", {tabIndex: 0, className: "fold"});

  function fold(isFolded) {
    for (const row of rest) row.classList.toggle("folded", isFolded);
    button.textContent = isFolded ? `Show ${count(rest.length)} more rows` : "Show fewer rows";
    button.ariaExpanded = !isFolded;
    rove(leading, next => rest.includes(next) && button.ariaExpanded === "false" && fold(false));
  }

  button.onclick = () => {
    const isFolded = button.ariaExpanded === "true";
    fold(isFolded);
    if (isFolded) button.scrollIntoView({block: "nearest"});
  };
  if (rest.length) section.querySelector("table").after(button);
  fold(true);
  for (const row of leading) {
    row.onclick = () => select(row);
    row.addEventListener("keydown", event => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      select(row);
    });
  }
}

const setUpTables = select => document.querySelectorAll(".table").forEach(section => setUpTable(section, select));
