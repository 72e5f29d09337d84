// The routes that ../README.md lists. The only argument is the port.

import cookieParser from "cookie-parser";
import express from "express";
import methodOverride from "method-override";
import multer from "multer";

const BODY_LIMIT = "10mb";

/**
 * @param {string} handler
 * @param {(request: express.Request) => unknown} [read] finds the value to report
 * @returns {express.RequestHandler}
 */
function report(handler, read) {
  return (request, response) => {
    const value = String(read?.(request) ?? "");
    response.set({ "X-Handler": handler, "X-Value": encodeURIComponent(value) }).end();
  };
}

const app = express();
app.use(express.json({ limit: BODY_LIMIT }));
app.use(express.urlencoded({ extended: true, limit: BODY_LIMIT }));
app.use(multer().any());
app.use(cookieParser());

// Every form of override that method-override's manual shows.
app.use(methodOverride("X-HTTP-Method"));
app.use(methodOverride("X-HTTP-Method-Override"));
app.use(methodOverride("X-Method-Override"));
app.use(methodOverride("_method"));
app.use(methodOverride((request) => request.body?._method));

app.post("/login", report("login"));
app.post(["/login-help", "/login/help"], report("help"));
app.get("/app", report("app"));
app.get("/app.js", report("script"));
app.delete("/x", report("delete"));
app.post("/x", report("upload"));
app.all(
  "/sms",
  report("sms", (request) => request.body?.phone ?? request.query.phone),
);
app.get(
  "/session",
  report("session", (request) => request.cookies.sid),
);

app.listen(Number(process.argv[2]), "127.0.0.1");
