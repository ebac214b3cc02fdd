// Draw each panel that charts.py has described, with plotly.js.
{
  const NARROW_PIXELS = 560;
  const MOST_BARS_WITH_EDGES = 120;
  const MOST_ZOOMED_TICKS = 9;
  const LETTER_PIXELS = 7.5;
  const AXIS_PIXELS = 70; // what an axis takes beside the names of its ticks
  const BARE_AXIS_PIXELS = 16; // the same, if it has no label
  const LONGEST_WORD = 14; // A longer one may be split.
  // The letters at which each kind of label wraps, and the pixels for a named row.
  const WIDE = { hover: 60, legend: 44, tick: 44, text: 60, row: 0, legendColumns: 3 };
  const NARROW = { hover: 40, legend: 40, tick: 14, text: 9, row: 38, legendColumns: 1 };
  const ZOOMED_FORMATS = { seconds: { tickformat: "~s", ticksuffix: "s" }, share: { tickformat: "~%" } };
  // What each button and key does to a range: how much of its width is kept, and how far it moves.
  const MOVES = { in: [0.5, 0], out: [2, 0], left: [1, -0.25], right: [1, 0.25] };
  const KEYS = { "+": "in", "=": "in", "-": "out", ArrowLeft: "left", ArrowRight: "right", 0: "reset" };

  // For each panel: its chart, the hidden names, and the range of each axis that is zoomed.
  const views = new Map();

  // plotly.js reads tags in its labels, so users' text is escaped. Long labels are wrapped.
  function label(text, width) {
    const oneLine = new RegExp(`\\S.{0,${width}}(?=\\s|$)|\\S{1,${Math.max(width, LONGEST_WORD)}}`, "gu");
    const lines = text.split("\n").flatMap((line) => line.match(oneLine) ?? []);
    const escape = (line) => line.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
    return lines.map(escape).join("<br>");
  }

  function trace(series, sizes) {
    const colour = series.colour;
    const hover = (text) => (Array.isArray(text) ? text.map(hover) : label(text, sizes.hover));
    const own = {
      x: series.x,
      y: series.y,
      name: label(series.name, sizes.legend),
      meta: { name: series.name, follows: series.follows },
      showlegend: Boolean(series.isInLegend),
      opacity: series.opacity ?? 1,
      hovertext: series.hover ? hover(series.hover) : undefined,
      hoverinfo: series.hover ? "text" : "skip",
    };
    if (series.kind === "cells") {
      const colorbar = { thickness: 12, title: { text: label(series.unit, sizes.legend), side: "right" } };
      return { ...own, type: "heatmap", z: series.values, zmin: 0, zmax: series.high, colorscale: "Viridis", colorbar, hoverongaps: false };
    }
    if (series.kind === "bars") {
      const { base, width, orientation } = series;
      const marker = { color: colour, line: { color: "white", width: series.hasEdges && series.x.length < MOST_BARS_WITH_EDGES ? 0.5 : 0 } };
      if (series.hatch) marker.pattern = { shape: series.hatch, fillmode: "overlay", fgcolor: "white", size: 6 };
      return { ...own, type: "bar", base: base ?? undefined, width, orientation, marker };
    }
    if (series.kind === "area") {
      return { ...own, mode: "lines", fill: "toself", fillcolor: colour, line: { width: 0 } };
    }
    const marker = { color: colour, symbol: series.marker, size: series.size, line: { color: colour, width: 1 } };
    const mode = series.dash ? (series.marker ? "lines+markers" : "lines") : "markers";
    const line = { color: colour, dash: series.dash, width: series.width, shape: series.isStep ? "hv" : "linear" };
    return { ...own, mode, marker, line };
  }

  // A click in the legend hides every trace of that name, and the bands and ceilings that follow it.
  function withHidden(traces, hidden) {
    const isHidden = ({ meta }) => hidden.has(meta.name) || hidden.has(meta.follows);
    return traces.map((own) => ({ ...own, visible: isHidden(own) ? "legendonly" : true }));
  }

  const place = (own, value) => (own.isLog ? Math.log10(value) : value);
  const wholeRange = (own) => own.range.map((end) => place(own, end));

  function ticks(own, zoom, sizes, room) {
    if (zoom && !own.zoomedTicks) return { tickmode: "auto", ...ZOOMED_FORMATS[own.unit] };
    let shown = own.ticks;
    if (zoom) {
      const inside = own.zoomedTicks.filter(([at]) => (place(own, at) - zoom[0]) * (place(own, at) - zoom[1]) <= 0);
      const every = Math.ceil(inside.length / Math.max(own.ticks.length, MOST_ZOOMED_TICKS));
      shown = inside.filter((_, number) => number % every === 0);
    }
    const letters = shown.reduce((sum, [, name]) => sum + name.length + 1, 0);
    const step = Math.ceil((letters * LETTER_PIXELS) / room) || 1; // so that no numbers run into each other
    shown = shown.filter((_, number) => number % step === 0);
    return { tickvals: shown.map(([at]) => at), ticktext: shown.map(([, name]) => label(name, sizes.tick)) };
  }

  function axis(own, zoom, pixels, sizes, isAcross) {
    return {
      title: { text: label(own.label, Math.max(Math.round(pixels / LETTER_PIXELS), NARROW.tick)), standoff: 8 },
      type: own.isLog ? "log" : "linear",
      range: [...(zoom ?? wholeRange(own))],
      ...ticks(own, zoom, sizes, isAcross && sizes === NARROW && own.mayThin ? pixels : Infinity),
      showgrid: own.hasGrid,
      gridcolor: "#e3e6ea",
      zeroline: false,
      automargin: true,
    };
  }

  // Panels that lie above each other share their x axis: they line up, and zoom together.
  const stackOf = (panel) => [...(panel.closest(".stacked")?.querySelectorAll(".panel") ?? [panel])];

  function leftMargin(panel, sizes) {
    const { y } = views.get(panel).chart;
    const letters = Math.max(0, ...y.ticks.map(([, name]) => name.length));
    return LETTER_PIXELS * Math.min(letters, sizes.tick + 1) + (y.label ? AXIS_PIXELS : BARE_AXIS_PIXELS);
  }

  async function draw(panel) {
    const { chart, hidden, zoom } = views.get(panel);
    const isNarrow = panel.clientWidth < NARROW_PIXELS;
    const sizes = isNarrow ? NARROW : WIDE;
    const traces = withHidden(chart.series.map((series) => trace(series, sizes)), hidden);
    const annotations = chart.texts
      .filter((text) => !(isNarrow && text.isOptional))
      .map((text) => ({
        ...text.style,
        text: label(text.text, text.style.textangle ? WIDE.text : sizes.text),
        align: text.style.xanchor,
        x: place(chart.x, text.x),
        y: place(chart.y, text.y),
        showarrow: false,
        font: { size: 11 },
      }));
    const legendRows = traces.filter((own) => own.showlegend).length / sizes.legendColumns;
    const height = Math.max(sizes.row * (chart.y.hasGrid ? 0 : chart.y.ticks.length) + AXIS_PIXELS, chart.height);
    const stack = stackOf(panel);
    const left = Math.max(...stack.map((other) => leftMargin(other, sizes)));
    const layout = {
      width: panel.clientWidth,
      height: height + 20 * Math.ceil(legendRows),
      margin: { l: stack.length > 1 ? left : 10, r: stack.length > 1 ? 30 : 10, t: 10, b: 10 },
      font: { family: "system-ui, sans-serif", size: 12, color: "#1d2329" },
      xaxis: axis(chart.x, zoom.x, panel.clientWidth - left, sizes, true),
      yaxis: axis(chart.y, zoom.y, height - AXIS_PIXELS, sizes),
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal", itemdoubleclick: false },
      showlegend: legendRows > 0,
      barmode: "overlay",
      hovermode: "closest",
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A finger must scroll the page.
      annotations,
    };
    await Plotly.react(panel.querySelector(".chart"), traces, layout, { displayModeBar: false, doubleClick: false, showTips: false });
    offerLegendToKeyboard(panel, traces.filter((own) => own.showlegend));
  }

  function offerLegendToKeyboard(panel, listed) {
    panel.querySelectorAll(".legend .traces").forEach((entry, number) => {
      entry.setAttribute("tabindex", 0);
      entry.setAttribute("role", "switch");
      entry.setAttribute("aria-checked", listed[number].visible === true);
      entry.onkeydown = (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        toggle(panel, listed[number].meta.name);
      };
    });
  }

  function toggle(panel, name) {
    const { hidden } = views.get(panel);
    if (!hidden.delete(name)) hidden.add(name);
    draw(panel);
  }

  function setZoom(panel, x, y) {
    views.get(panel).zoom.y = y;
    for (const other of stackOf(panel)) {
      views.get(other).zoom.x = x;
      draw(other);
    }
  }

  function move(panel, name) {
    const { chart, zoom } = views.get(panel);
    if (name === "reset") return setZoom(panel, undefined, undefined);
    const [first, last] = wholeRange(chart.x);
    const [start, end] = zoom.x ?? [first, last];
    const [kept, shift] = MOVES[name];
    const width = (end - start) * kept;
    if (width >= last - first) return setZoom(panel, undefined, undefined);
    const from = Math.min(Math.max((start + end - width) / 2 + shift * width, first), last - width);
    setZoom(panel, [from, from + width], zoom.y);
  }

  function listen(panel) {
    const plot = panel.querySelector(".chart");
    plot.on("plotly_legendclick", ({ data, curveNumber }) => {
      toggle(panel, data[curveNumber].meta.name);
      return false;
    });
    plot.on("plotly_relayout", (change) => {
      const { zoom } = views.get(panel);
      const dragged = (name) => (Object.keys(change).some((key) => key.startsWith(`${name}axis.range`)) ? [...plot.layout[`${name}axis`].range] : zoom[name]);
      setZoom(panel, dragged("x"), dragged("y"));
    });
    plot.on("plotly_doubleclick", () => move(panel, "reset"));
    for (const button of panel.querySelectorAll("[data-move]")) button.onclick = () => move(panel, button.dataset.move);
    panel.querySelector(".zoom").hidden = false;
    panel.querySelector(".zoom").onkeydown = (event) => {
      if (!(event.key in KEYS) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      move(panel, KEYS[event.key]);
    };
  }

  async function start(packed) {
    const bytes = Uint8Array.from(atob(packed.textContent), (letter) => letter.charCodeAt(0));
    const script = document.createElement("script");
    script.textContent = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
    document.head.append(script);
    const panels = [...document.querySelectorAll(".panel")];
    for (const panel of panels) {
      views.set(panel, { chart: JSON.parse(panel.querySelector("script").textContent), hidden: new Set(), zoom: {} });
    }
    const drawAll = () => Promise.all(panels.map(draw));
    let width = innerWidth;
    await drawAll();
    panels.forEach(listen);
    addEventListener("resize", () => width !== (width = innerWidth) && drawAll());
    matchMedia("print").addEventListener("change", drawAll);
    // A folded panel has no width yet.
    for (const fold of document.querySelectorAll("details:has(.panel)")) {
      fold.ontoggle = () => fold.open && fold.querySelectorAll(".panel").forEach(draw);
    }
  }

  const packed = document.getElementById("chart-library");
  (packed ? start(packed) : Promise.resolve()).then(() => (document.body.dataset.ready = "yes"));
}
