//! The read-only HTTP routes.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use pipeline_api::{Code, Error, Result};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::history::SAMPLE_INTERVAL;
use super::{Monitor, metrics};

const TEXT: &str = "text/plain; charset=utf-8";
const POLICY: &str =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:";
/// Clients must not use up the file descriptors that the run needs.
const MOST_CONNECTIONS: usize = 64;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);

/// Serves until the process ends.
pub async fn listen(address: SocketAddr, monitor: Arc<Monitor>) -> Result<()> {
    let refused =
        |cause| Error::new(Code::Io, format!("cannot listen on {address}: {cause}. Choose another `http.listen`"));
    let listener = TcpListener::bind(address).await.map_err(refused)?;
    tracing::info!("the status page is at http://{}/", listener.local_addr().map_err(refused)?);
    tokio::spawn(record_history(monitor.clone()));

    let free_slots = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    tokio::spawn(async move {
        while let Ok(permit) = free_slots.clone().acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let monitor = monitor.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(request.method(), request.uri().path(), &monitor)))
            });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .keep_alive(false)
                .serve_connection(TokioIo::new(socket), service);
            tokio::spawn(async move {
                // A client that fails or stalls concerns no one else.
                let _ = tokio::time::timeout(LONGEST_CONNECTION, connection).await;
                drop(permit);
            });
        }
    });
    Ok(())
}

async fn record_history(monitor: Arc<Monitor>) {
    loop {
        monitor.figures().record_sample();
        tokio::time::sleep(SAMPLE_INTERVAL).await;
    }
}

fn page() -> String {
    include_str!("page.html").replace("/* page.js */", include_str!("page.js"))
}

fn answer(method: &Method, path: &str, monitor: &Monitor) -> Response<String> {
    let (code, kind, body) = match path {
        _ if method != Method::GET && method != Method::HEAD => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "read-only\n".into())
        }
        "/" => (StatusCode::OK, "text/html; charset=utf-8", page()),
        "/history.json" => {
            (StatusCode::OK, "application/json", serde_json::json!(monitor.figures().history).to_string())
        }
        "/status.json" => (StatusCode::OK, "application/json", serde_json::json!(monitor.status()).to_string()),
        "/metrics" => (StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics::render(&monitor.status())),
        "/healthz" if monitor.is_healthy() => {
            (StatusCode::OK, TEXT, format!("ok\n{}", monitor.figures().status.describe_pauses()))
        }
        "/healthz" => {
            let cause =
                monitor.figures().status.error.clone().unwrap_or_else(|| "there is work and no progress".into());
            (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{cause}\n"))
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "there are /, /status.json, /history.json, /metrics and /healthz\n".into()),
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (ALLOW, "GET, HEAD"),
        (CACHE_CONTROL, "no-store"),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let response = headers
        .into_iter()
        .fold(Response::builder().status(code), |response, (name, value)| response.header(name, value));
    response.body(body).unwrap_or_default()
}
