//! The web console: the files of `web/`, embedded in the binary and served under a strict
//! Content Security Policy.

use axum::Router;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get};
use base64::prelude::{BASE64_STANDARD, Engine};
use include_dir::{Dir, File, include_dir};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64;

static WEB: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/admin/console/web");

/// The files hold nothing of the broker's, so they need no login.
pub(super) fn router() -> Router {
    let page = WEB.get_file("index.html").expect("it is embedded");
    let policy = policy(page.contents_utf8().expect("it is text"));
    let (mut router, mut folders) = (Router::new().route("/", serve(page, &policy)), vec![&WEB]);
    while let Some(folder) = folders.pop() {
        folders.extend(folder.dirs());
        for file in folder.files() {
            router = router.route(&format!("/{}", file.path().display()), serve(file, &policy));
        }
    }
    router
}

/// The Content Security Policy.
///
/// An import map cannot be a file of its own, so it is admitted by its hash. Trusted types with
/// no policy make the browser refuse every attempt to turn a string into markup.
fn policy(page: &str) -> HeaderValue {
    let (_, rest) = page.split_once(r#"<script type="importmap">"#).expect("it has an import map");
    let (map, _) = rest.split_once("</script>").expect("which ends");
    // A browser hashes the text after it has made every line end a line feed.
    let hash = BASE64_STANDARD.encode(Sha256::digest(map.replace("\r\n", "\n")));
    let policy = format!(
        "default-src 'none'; script-src 'self' 'sha256-{hash}'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'"
    );
    policy.try_into().expect("it is ASCII")
}

fn serve(file: &'static File, policy: &HeaderValue) -> MethodRouter {
    let kind = match file.path().extension().and_then(|it| it.to_str()) {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js" | "mjs") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    let tag = format!("\"{:x}\"", xxh3_64(file.contents())).try_into().expect("it is ASCII");
    let headers = HeaderMap::from_iter([
        (header::CONTENT_TYPE, HeaderValue::from_static(kind)),
        (header::CONTENT_SECURITY_POLICY, policy.clone()),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (header::REFERRER_POLICY, HeaderValue::from_static("no-referrer")),
        // Browsers ask each time, so an upgrade never leaves them with a mix of two versions.
        (header::CACHE_CONTROL, HeaderValue::from_static("no-cache")),
        (header::ETAG, tag),
    ]);
    get(async move |request: HeaderMap| {
        if request.get(header::IF_NONE_MATCH) == headers.get(header::ETAG) {
            (StatusCode::NOT_MODIFIED, headers).into_response()
        } else {
            (headers, file.contents()).into_response()
        }
    })
}
