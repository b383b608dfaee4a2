//! The web console: the files of `web/`, embedded in the binary and served under a strict
//! Content Security Policy.

use axum::Router;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use include_dir::{Dir, File, include_dir};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

static WEB: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/admin/console/web");

/// Browsers ask for these each time, so an upgrade never leaves them with a mix of two versions.
const ASK_AGAIN: &str = "no-cache";
/// For a path that has the version in it. Asking for each script again would take half of a page's time.
const KEEP: &str = "max-age=31536000, immutable";

/// The files hold nothing of the broker's, so they need no login.
pub(super) fn router() -> Router {
    let (mut files, mut folders) = (Vec::new(), vec![&WEB]);
    while let Some(folder) = folders.pop() {
        folders.extend(folder.dirs());
        files.extend(folder.files());
    }
    let version = files.iter().fold(0, |hash, file| xxh3_64_with_seed(file.contents(), hash));
    let page = page(&format!("v-{version:x}"));
    let policy = policy(&page);
    let mut router = Router::new().route("/", serve("index.html", page.into(), ASK_AGAIN, &policy));
    for file in files {
        let path = file.path().to_str().expect("it is ASCII");
        let serve = |caching| serve(path, file.contents().into(), caching, &policy);
        router = router.route(&format!("/{path}"), serve(ASK_AGAIN));
        router = router.route(&format!("/v-{version:x}/{path}"), serve(KEEP));
    }
    router
}

/// `index.html`, with its scripts and styles in the folder of this version.
fn page(folder: &str) -> String {
    let page = WEB.get_file("index.html").and_then(File::contents_utf8).expect("it is embedded");
    page.replace("\"./", &format!("\"./{folder}/"))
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

fn serve(path: &str, contents: Bytes, caching: &'static str, policy: &HeaderValue) -> MethodRouter {
    let kind = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js" | "mjs") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    let tag = format!("\"{:x}\"", xxh3_64(&contents)).try_into().expect("it is ASCII");
    let headers = HeaderMap::from_iter([
        (header::CONTENT_TYPE, HeaderValue::from_static(kind)),
        (header::CONTENT_SECURITY_POLICY, policy.clone()),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (header::REFERRER_POLICY, HeaderValue::from_static("no-referrer")),
        (header::CACHE_CONTROL, HeaderValue::from_static(caching)),
        (header::ETAG, tag),
    ]);
    get(async move |request: HeaderMap| {
        if request.get(header::IF_NONE_MATCH) == headers.get(header::ETAG) {
            (StatusCode::NOT_MODIFIED, headers).into_response()
        } else {
            (headers, contents).into_response()
        }
    })
}
