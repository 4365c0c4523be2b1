// The last script of every page. The earlier ones have awaited their data and drawn it.
document.querySelector("main").ariaBusy = false;
