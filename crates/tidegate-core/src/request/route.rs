//! The other paths whose handler a framework may run for a request.

use super::path::NormalPath;

/// What WordPress's REST paths start with.
pub(crate) const REST_PREFIX: &str = "/wp-json";
/// The query or form field in which WordPress also takes a REST path.
pub(crate) const REST_FIELD: &str = "rest_route";

/// The scripts through which Laravel, Symfony and WordPress serve every route.
const FRONT_CONTROLLERS: [&str; 3] = ["/index.php", "/app.php", "/app_dev.php"];
/// The folders that hold those scripts, which some hosts leave in the URL.
const DOCUMENT_ROOTS: [&str; 2] = ["/public", "/web"];

/// A `GET` for `/app.js` asks for a file, and not for the page `/app` in another format.
const FILE_EXTENSIONS: &[&str] = &[
    "js", "mjs", "css", "map", "wasm", "png", "jpg", "jpeg", "gif", "svg", "webp", "avif", "ico",
    "woff", "woff2", "ttf", "otf", "eot", "mp3", "mp4", "webm",
];

/// The paths that frameworks make of a request's own.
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
    /// `only_fetches` says that the request's method is `GET` or `HEAD`.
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
            routes.rewritten.extend(script_of(path).map(String::from));
            routes.rewritten.extend(behind_front_controller(path));
            routes.rewritten.extend(without_line_end(path).map(String::from));
        }
        routes
            .rewritten
            .extend(after_authority(sent).map(|path| NormalPath::new(path).path.into()));
        routes
    }

    /// Every reading of every one of them.
    pub(crate) fn readings(&self) -> impl Iterator<Item = &str> {
        let unsuffixed = self.without_format.iter().flat_map(NormalPath::readings);
        unsuffixed.chain(self.rewritten.iter().map(String::as_str))
    }
}

/// Rails looks for the suffix before it decodes the path.
fn split_format(sent: &str) -> Option<(&str, &str)> {
    let (route, suffix) = sent.trim_end_matches('/').rsplit_once('.')?;
    let is_format = !suffix.is_empty() && !suffix.contains('/') && !route.ends_with('/');
    is_format.then_some((route, suffix))
}

/// Node's URL parser takes `//user@host/login` for `/login` on that host.
fn after_authority(sent: &str) -> Option<&str> {
    let (authority, path) =
        sent.strip_prefix(['/', '\\'])?.strip_prefix(['/', '\\'])?.split_once(['/', '\\'])?;
    authority.contains('@').then_some(path)
}

/// PHP runs `/a.php` for any path below it.
fn script_of(path: &str) -> Option<&str> {
    path.find(".php/").map(|start| &path[..start + ".php".len()])
}

/// The path without its front controller, and also without the folder that holds that.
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

/// In the expressions that Django and WordPress route by, `$` also matches before a last newline.
fn without_line_end(path: &str) -> Option<&str> {
    let trimmed = path.trim_end_matches(|c: char| c.is_control() || c.is_whitespace());
    let route = trimmed.strip_suffix('/').filter(|route| !route.is_empty()).unwrap_or(trimmed);
    (trimmed.len() < path.len()).then_some(route)
}
