//! The `method` and `path` conditions, under each way in which frameworks route a request.

use super::conditions::{Matcher, any_or_none};
use super::field::Strictness;
use crate::request::conventions::{ANY_METHOD, REST_PREFIX};
use crate::request::facts::Facts;
use crate::request::path::{NormalPath, Target};
use crate::request::pattern::PathPattern;

impl Matcher {
    pub(super) fn is_method_met(&self, facts: &Facts<'_>, strictness: Strictness) -> bool {
        if self.methods.is_empty() {
            return true;
        }
        let sent_fits = facts.method.is_some_and(|method| self.has_method(method));
        let overrides = || facts.method_overrides(self.is_for_wordpress(facts));
        if strictness == Strictness::Loose {
            sent_fits
                || overrides().iter().any(|method| method == ANY_METHOD || self.has_method(method))
        } else {
            sent_fits && overrides().iter().all(|method| self.has_method(method))
        }
    }

    pub(super) fn is_path_met(&self, facts: &Facts<'_>, strictness: Strictness) -> bool {
        any_or_none(&self.paths, |pattern| {
            let Some((sent, normal)) = facts.sent_path().zip(facts.path()) else { return false };
            match strictness {
                Strictness::Loose => {
                    pattern.matches(normal) || is_routed_in(pattern, normal, facts)
                }
                Strictness::Sure => {
                    pattern.matches_surely(normal) && !is_routed_out(pattern, facts)
                }
                Strictness::AsSent => {
                    pattern.matches_as_sent(sent) && !is_routed_out(pattern, facts)
                }
            }
        })
    }

    /// Whether the request's path fits only once a suffix such as `.json` is taken off.
    pub(crate) fn is_met_in_another_format(&self, facts: &Facts<'_>) -> bool {
        let fits = |path: &NormalPath<'_>| self.paths.iter().any(|pattern| pattern.matches(path));
        facts.routes().and_then(|routes| routes.without_format.as_ref()).is_some_and(fits)
            && !facts.path().is_some_and(fits)
    }

    /// Whether one of the matcher's paths fits a redirect's `Location`.
    pub(crate) fn has_path_of(&self, location: &str) -> bool {
        let path = NormalPath::new(Target::parse(location).path);
        self.paths.iter().any(|pattern| pattern.matches(&path))
    }

    /// Whether the matcher names both a method and whole paths, as one for a login form does.
    pub(crate) fn names_endpoints(&self) -> bool {
        !self.methods.is_empty()
            && !self.paths.is_empty()
            && !self.paths.iter().any(PathPattern::has_wildcard)
    }

    /// Whether one of the matcher's paths is in WordPress's REST API.
    pub(crate) fn names_rest_path(&self) -> bool {
        self.paths.iter().any(|pattern| pattern.wordpress_folder().is_some())
    }

    /// Returns whether `method` is one of the matcher's methods. `GET` includes `HEAD`.
    pub(super) fn has_method(&self, method: &str) -> bool {
        self.methods.iter().any(|wanted| {
            method.eq_ignore_ascii_case(wanted)
                || (wanted == "GET" && method.eq_ignore_ascii_case("HEAD"))
        })
    }

    /// Whether the request can meet this matcher in WordPress's REST API. Elsewhere `_method` in a
    /// `GET` must not count, or an image on any page could spend its visitors' login attempts.
    fn is_for_wordpress(&self, facts: &Facts<'_>) -> bool {
        if !self.paths.is_empty() {
            return self.names_rest_path();
        }
        facts.path().is_some_and(|normal| normal.path.contains(REST_PREFIX))
            || facts.rest_routes().next().is_some()
    }
}

/// Whether a framework may route the request to a path that fits.
fn is_routed_in(pattern: &PathPattern, normal: &NormalPath<'_>, facts: &Facts<'_>) -> bool {
    let by_rest_route = |folder: &str| {
        normal.readings().any(|path| path.starts_with(folder))
            && facts.rest_routes().any(|route| pattern.fits(&format!("{folder}{route}")))
    };
    facts.routes().is_some_and(|routes| routes.readings().any(|path| pattern.fits(path)))
        || pattern.wordpress_folder().is_some_and(by_rest_route)
}

/// Whether a framework may route the request, whose own path fits, to a handler elsewhere.
fn is_routed_out(pattern: &PathPattern, facts: &Facts<'_>) -> bool {
    if facts.rest_routes().next().is_some() {
        return true;
    }
    // A pattern with no wildcard names the very path that was sent, so that path is meant.
    let Some(routes) = facts.routes().filter(|_| pattern.has_wildcard()) else { return false };
    let names_script = pattern.written().contains(".php");
    let behind_file = routes.without_format.as_ref().filter(|_| routes.poses_as_file);
    (!names_script && routes.rewritten.iter().any(|path| !pattern.fits(path)))
        || behind_file.is_some_and(|route| !pattern.matches(route))
}
