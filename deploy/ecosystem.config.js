// pm2 start deploy/ecosystem.config.js --only gauntlet-miner
// Each reads the .env file in the clone.
const path = require("path");

const clone = path.resolve(__dirname, "..");

module.exports = {
  apps: ["miner", "validator"].map((role) => ({
    name: `gauntlet-${role}`,
    cwd: clone,
    script: path.join(clone, ".venv/bin/gauntlet"),
    args: [role],
    interpreter: "none",
    restart_delay: 30000,
    stop_exit_codes: [2], // it needs the operator: an eviction, a newer protocol, or a wrong setting
    kill_timeout: 300000, // time for a node to finish what it is writing
  })),
};
