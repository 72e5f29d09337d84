//! The gate as a reverse proxy before real web frameworks.
//!
//! Frameworks take many spellings of one request. If one of them reaches a handler without being
//! counted, it is a way round the rule.

mod application;
mod credentials;
mod django_admin;
mod fields;
mod message;
mod methods;
mod paths;
mod table;

pub(crate) use application::Application;
use application::Framework;

/// Checks every table, and reports all the rows that fail together.
async fn check_every_table(framework: Framework) {
    let application = Application::start(framework);
    let tables = [
        paths::login(),
        paths::page_beside_a_script(),
        methods::delete(),
        fields::phone("json.phone"),
        fields::phone("form.phone"),
        fields::phone("query.phone"),
        credentials::bearer(),
        credentials::cookie(),
    ];
    let mut failures = Vec::new();
    for table in tables {
        failures.extend(table.check(&application).await);
    }
    assert!(failures.is_empty(), "{} rows fail:\n{}", failures.len(), failures.join("\n"));
}

#[tokio::test]
async fn whatever_reaches_a_django_handler_is_counted() {
    check_every_table(Framework::Django).await;
}

#[tokio::test]
async fn whatever_reaches_an_express_handler_is_counted() {
    check_every_table(Framework::Express).await;
}

#[tokio::test]
async fn whatever_reaches_a_laravel_handler_is_counted() {
    check_every_table(Framework::Laravel).await;
}

#[tokio::test]
async fn whatever_reaches_a_rails_handler_is_counted() {
    check_every_table(Framework::Rails).await;
}
