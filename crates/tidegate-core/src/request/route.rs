//! The other paths whose handler a framework may run for a request.

use super::path::NormalPath;

/// The scripts through which Laravel, Symfony and WordPress serve every route.
const FRONT_CONTROLLERS: [&str; 3] = ["/index.php", "/app.php", "/app_dev.php"];
/// The folders that contain the front controllers, which some hosts leave in the URL.
const DOCUMENT_ROOTS: [&str; 2] = ["/public", "/web"];

/// The extensions of static files. A `GET` for `/app.js` asks for a file, and not for the page
/// `/app` in another format.
const FILE_EXTENSIONS: &[&str] = &[
    "js", "mjs", "css", "map", "wasm", "png", "jpg", "jpeg", "gif", "svg", "webp", "avif", "ico",
    "woff", "woff2", "ttf", "otf", "eot", "mp3", "mp4", "webm",
];

/// The other paths that frameworks may derive from a request's path.
#[derive(Debug, Default)]
pub(crate) struct Routes<'a> {
    /// The path without a suffix such as `.json`, which Rails takes for a format.
    pub without_format: Option<NormalPath<'a>>,
    /// Whether that suffix is a file's extension, on a request that does not fetch a file.
    pub poses_as_file: bool,
    /// What PHP and Django route by: `/login` for `/index.php/login` or `/login%0A`, and `/a.php`
    /// for `/a.php/b`.
    pub rewritten: Vec<String>,
}

impl<'a> Routes<'a> {
    /// Finds the routes of a path. `only_fetches` says that the request's method is `GET` or
    /// `HEAD`.
    pub(crate) fn new(sent: &'a str, normal: &NormalPath<'_>, only_fetches: bool) -> Self {
        let mut routes = Self::default();

        if let Some((route, suffix)) = split_format(sent) {
            let is_file = FILE_EXTENSIONS.iter().any(|file| suffix.eq_ignore_ascii_case(file));
            if !(is_file && only_fetches) {
                routes.without_format = Some(NormalPath::new(route));
                routes.poses_as_file = is_file;
            }
        }
        for path in normal.readings() {
            // Few paths name a script, and this search is far quicker than those that it saves.
            if path.as_bytes().array_windows().any(|bytes| bytes == b".php") {
                routes.rewritten.extend(script_of(path).map(String::from));
                routes.rewritten.extend(behind_front_controller(path));
            }
            routes.rewritten.extend(without_line_end(path).map(String::from));
        }
        routes
            .rewritten
            .extend(after_authority(sent).map(|path| NormalPath::new(path).path.into()));
        routes
    }

    /// Returns every reading of every route.
    pub(crate) fn readings(&self) -> impl Iterator<Item = &str> {
        let unsuffixed = self.without_format.iter().flat_map(NormalPath::readings);
        unsuffixed.chain(self.rewritten.iter().map(String::as_str))
    }
}

/// Splits `/login.json` into `/login` and `json`. Like Rails, it does so before decoding the path.
fn split_format(sent: &str) -> Option<(&str, &str)> {
    let (route, suffix) = sent.trim_end_matches('/').rsplit_once('.')?;
    let is_format = !suffix.is_empty() && !suffix.contains('/') && !route.ends_with('/');
    is_format.then_some((route, suffix))
}

/// Returns `login` for `//user@host/login`, which Node's URL parser takes for a path on that host.
fn after_authority(sent: &str) -> Option<&str> {
    let (authority, path) =
        sent.strip_prefix(['/', '\\'])?.strip_prefix(['/', '\\'])?.split_once(['/', '\\'])?;
    authority.contains('@').then_some(path)
}

/// Returns `/a.php` for any path below it, since PHP runs that script.
fn script_of(path: &str) -> Option<&str> {
    path.find(".php/").map(|start| &path[..start + ".php".len()])
}

/// Returns the path without its front controller, and again without its document root too.
fn behind_front_controller(path: &str) -> Vec<String> {
    let Some((folder, route)) = FRONT_CONTROLLERS.iter().find_map(|name| path.split_once(name))
    else {
        return Vec::new();
    };
    let site = DOCUMENT_ROOTS.iter().find_map(|root| folder.strip_suffix(root));
    // WordPress ends such a route at an encoded `?`.
    let route = route.split('?').next().unwrap_or(route);
    let route_below = |base: &str| match route.trim_start_matches('/') {
        "" if !base.is_empty() => base.to_owned(),
        route => format!("{base}/{route}"),
    };
    [folder].into_iter().chain(site).map(route_below).collect()
}

/// Returns the path without trailing whitespace, if it has any. In the expressions that Django and
/// WordPress route by, `$` also matches before a final newline.
fn without_line_end(path: &str) -> Option<&str> {
    let trimmed = path.trim_end_matches(|c: char| c.is_control() || c.is_whitespace());
    let route = trimmed.strip_suffix('/').filter(|route| !route.is_empty()).unwrap_or(trimmed);
    (trimmed.len() < path.len()).then_some(route)
}
