//! One answer for all who ask the same at the same time, as monitoring agents do.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use axum::Extension;
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};

use super::answer::Answer;
use super::failure::Outcome;
use crate::base::ids::Name;

/// All that the answer to a `GET` depends on, but for the time.
#[derive(PartialEq, Eq)]
pub(super) struct Question {
    pub user: Option<Name>,
    pub uri: Uri,
}

struct Shared {
    question: Question,
    began: Instant,
    headers: HeaderMap,
    answer: Weak<Answer>,
}

/// The long answers that some client is still reading.
#[derive(Default)]
pub(super) struct SharedAnswers(Mutex<Vec<Shared>>);

impl SharedAnswers {
    /// An answer is shared only if it was begun after the question came, so it is as current as one
    /// made anew.
    pub(super) async fn get_or_make(
        &self,
        question: Question,
        came: Instant,
        make: impl Future<Output = Outcome>,
    ) -> Outcome {
        if let Some(response) = self.find(&question, came) {
            return Ok(response);
        }
        let (began, response) = (Instant::now(), make.await?);
        if let Some(answer) = response.extensions().get().map(Arc::downgrade) {
            let shared = Shared { question, began, headers: response.headers().clone(), answer };
            self.0.lock().expect("a panic aborts").push(shared);
        }
        Ok(response)
    }

    fn find(&self, question: &Question, came: Instant) -> Option<Response> {
        let mut all = self.0.lock().expect("a panic aborts");
        all.retain(|it| it.answer.strong_count() > 0);
        let found = all.iter().find(|it| it.question == *question && it.began > came)?;
        Some((found.headers.clone(), Extension(found.answer.upgrade()?)).into_response())
    }
}
