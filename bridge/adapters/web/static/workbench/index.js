// Imports each workbench panel.

import "./changes.js";
import "./files.js";
import "./findings.js";
import "./search.js";
import "./timeline.js";
