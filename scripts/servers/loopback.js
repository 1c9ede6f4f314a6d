// Preloaded into a Node server that has no setting for its address, so that it listens on loopback only.
const net = require("net");

const listenAnywhere = net.Server.prototype.listen;

net.Server.prototype.listen = function (port, ...others) {
  const onListening = others.find((other) => typeof other === "function");
  return listenAnywhere.call(this, { port: Number(port), host: "127.0.0.1" }, onListening);
};
