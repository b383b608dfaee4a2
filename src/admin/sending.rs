//! Handing a response's body to its connection, a part at a time.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes, HttpBody};
use axum::response::Response;
use hyper::body::{Frame, SizeHint};

use super::answer::{Answer, Position};
use super::failure::Failure;
use super::slots::{Activity, SlotUse};
use crate::base::limits::HTTP_PART_BYTES;

type Step = Pin<Box<dyn Future<Output = Result<(), Failure>> + Send>>;

/// Extends a response with what must succeed before the end of its answer is sent.
#[derive(Clone)]
struct LastStep(Arc<Mutex<Option<Step>>>);

/// Takes `step` only once the client has read nearly all of the answer, and not if it never does.
pub(super) async fn before_end(
    mut response: Response,
    step: impl Future<Output = Result<(), Failure>> + Send + 'static,
) -> Result<Response, Failure> {
    if response.extensions().get::<Arc<Answer>>().is_none() {
        return step.await.map(|()| response);
    }
    response.extensions_mut().insert(LastStep(Arc::new(Mutex::new(Some(Box::pin(step))))));
    Ok(response)
}

/// Gives a response the body that an [`Answer`] among its extensions stands for. The connection is
/// in use until that has been sent.
pub(super) fn attach(mut response: Response, usage: SlotUse) -> Response {
    let Some(answer) = response.extensions_mut().remove::<Arc<Answer>>() else {
        return response.map(|body| Body::new(Watched { body, usage }));
    };
    let last_step = response.extensions_mut().remove::<LastStep>();
    let last_step = last_step.and_then(|it| it.0.lock().expect("a panic aborts").take());
    let unsent_bytes = answer.length_bytes();
    let body = AnswerBody { answer, at: Position::default(), unsent_bytes, last_step };
    usage.set(Activity::Transferring);
    response.map(|_| Body::new(Watched { body, usage }))
}

struct AnswerBody {
    answer: Arc<Answer>,
    at: Position,
    unsent_bytes: u64,
    last_step: Option<Step>,
}

impl HttpBody for AnswerBody {
    type Data = Bytes;
    type Error = String;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, String>>> {
        let this = self.get_mut();
        if this.unsent_bytes <= HTTP_PART_BYTES as u64
            && let Some(step) = &mut this.last_step
        {
            let outcome = ready!(step.as_mut().poll(cx));
            this.last_step = None;
            outcome.map_err(|failure| failure.reason)?;
        }
        let part = this.answer.read(&mut this.at);
        this.unsent_bytes -= part.as_ref().map_or(0, |it| it.len() as u64);
        Poll::Ready(part.map(|it| Ok(Frame::data(it))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.unsent_bytes)
    }
}

/// A body that notes its client's progress. It is asked for more only as the socket takes it.
struct Watched<B> {
    body: B,
    usage: SlotUse,
}

impl<B: HttpBody + Unpin> HttpBody for Watched<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        self.usage.note_progress();
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
