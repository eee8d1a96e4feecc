//! The server's main loop. It accepts connections, refuses those that are past a limit, and serves
//! each of the others in a task of its own.

use std::{
    collections::HashMap,
    io::ErrorKind,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use axum::{
    Router,
    extract::State,
    http::StatusCode,
    middleware::{map_response, map_response_with_state},
    response::Response,
};
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
    task::JoinSet,
};
use tokio_io_timeout::TimeoutWriter;

use crate::{Account, ApiSocket, CLIENT_TIMEOUT, Error, Peer, Service, error};
use presenced_api::{LOG_HEADER, request::HEAD_LIMIT, text::json_line};

/// How many connections may be open before only root gets more. It leaves descriptors free for the
/// monitor's own checks.
const CONNECTION_LIMIT: usize = 4096;
/// How long a refused connection stays open, so that the client can send its request and read the
/// refusal.
const REFUSAL_LINGER: Duration = Duration::from_millis(250);
/// How many refused connections stay open at a time.
const LINGER_LIMIT: usize = 64;
/// How often the server checks that its socket file is still there.
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Serves until `stop` closes, and then lets the open replies finish.
pub async fn serve<S: Service>(
    mut socket: ApiSocket,
    routes: Router<Arc<S>>,
    service: Arc<S>,
    mut stop: watch::Receiver<()>,
) -> Result<()> {
    let mut listener = UnixListener::from_std(socket.listener.try_clone()?)?;
    let router = routes
        .layer(map_response(error::as_json))
        .layer(map_response_with_state(service.clone(), add_log_header::<S>))
        .with_state(service.clone());
    let mut connections = JoinSet::new();
    let mut refusals = JoinSet::new();
    // Each uid's account, with its number of open connections.
    let mut accounts: HashMap<u32, (Arc<Account>, usize)> = HashMap::new();
    let all_waiting = Arc::new(AtomicUsize::new(0));
    let mut last_error = String::new();
    let mut socket_check = tokio::time::interval(SOCKET_CHECK_INTERVAL);
    socket_check.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let accepted = tokio::select! {
            biased;
            _ = stop.changed() => break,
            Some(closed) = connections.join_next() => {
                accounts.entry(closed?).and_modify(|(_, count)| *count -= 1);
                continue;
            }
            Some(_) = refusals.join_next() => continue,
            _ = socket_check.tick() => {
                accounts.retain(|_, (account, count)| *count > 0 || !account.is_idle());
                if let Err(error) = rebind_if_gone(&mut socket, &mut listener) {
                    let error = format!("{error:#}");
                    if error != last_error {
                        log::error!("{error}");
                        last_error = error;
                    }
                } else {
                    last_error.clear();
                }
                continue;
            }
            accepted = listener.accept() => accepted,
        };
        S::charge();
        let (credentials, stream) =
            match accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream))) {
                Ok(accepted) => accepted,
                Err(error) => {
                    log::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(REFUSAL_LINGER).await;
                    continue;
                }
            };
        let peer = Peer {
            uid: credentials.uid(),
            pid: credentials.pid().map(|pid| pid as u32).filter(|pid| *pid != 0),
        };
        let (account, count) =
            accounts.entry(peer.uid).or_insert_with(|| (Account::new(all_waiting.clone()), 0));
        let limit = service.connections_per_user();
        let of_user = count.saturating_sub(account.waiting());
        let of_all = connections.len().saturating_sub(all_waiting.load(Relaxed));
        if of_user < limit && (peer.uid == 0 || of_all < CONNECTION_LIMIT) {
            *count += 1;
            connections.spawn(serve_connection::<S>(
                stream,
                peer,
                account.clone(),
                router.clone(),
                stop.clone(),
            ));
        } else if refuse(&stream, limit) && refusals.len() < LINGER_LIMIT {
            refusals.spawn(async move {
                tokio::time::timeout(REFUSAL_LINGER, drain::<S>(stream)).await
            });
        }
    }
    let _ = tokio::time::timeout(Duration::from_secs(1), connections.join_all()).await;
    Ok(())
}

async fn add_log_header<S: Service>(
    State(service): State<Arc<S>>,
    mut response: Response,
) -> Response {
    if let Some(id) = service.log_id()
        && let Ok(value) = id.parse()
    {
        response.headers_mut().insert(LOG_HEADER, value);
    }
    response
}

/// Binds the socket again if its file has been deleted.
fn rebind_if_gone(socket: &mut ApiSocket, listener: &mut UnixListener) -> Result<()> {
    if let Some(new) = socket.rebind_if_gone()? {
        *listener = UnixListener::from_std(new.listener.try_clone()?)?;
        *socket = new;
        log::warn!("the API's socket had gone, and is bound again");
    }
    Ok(())
}

/// Serves one connection until it closes, and returns the uid that it was counted against.
async fn serve_connection<S: Service>(
    stream: UnixStream,
    peer: Peer,
    account: Arc<Account>,
    router: Router,
    mut stop: watch::Receiver<()>,
) -> u32 {
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(CLIENT_TIMEOUT));
    let router = TowerToHyperService::new(router);
    let service = hyper::service::service_fn(|mut request| {
        request.extensions_mut().insert(peer);
        request.extensions_mut().insert(account.clone());
        hyper::service::Service::call(&router, request)
    });
    let mut connection = std::pin::pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_TIMEOUT)
            .max_buf_size(HEAD_LIMIT)
            .serve_connection(TokioIo::new(Box::pin(stream)), service)
    );
    let mut stopping = std::pin::pin!(stop.changed().fuse());
    let serving = std::future::poll_fn(|context| {
        if stopping.as_mut().poll(context).is_ready() {
            connection.as_mut().graceful_shutdown();
        }
        connection.as_mut().poll(context)
    });
    // An error here is the client's fault: it hung up, was too slow, or did not speak HTTP.
    let _ = account.in_turns::<S, _>(std::pin::pin!(serving)).await;
    peer.uid
}

/// Sends a 429 without reading the request, and returns whether it was sent.
fn refuse(stream: &UnixStream, limit: usize) -> bool {
    let status = StatusCode::TOO_MANY_REQUESTS;
    let message =
        format!("a user may have {limit} connections open, and all users {CONNECTION_LIMIT}");
    let body = json_line(&Error::new(status, "too-many-connections", message));
    let head = format!("HTTP/1.1 {status}\r\ncontent-type: application/json\r\nconnection: close");
    let reply = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    rustix::net::send(stream, reply.as_bytes(), rustix::net::SendFlags::NOSIGNAL).is_ok()
}

/// Reads and discards what a refused client sends, until it hangs up.
async fn drain<S: Service>(stream: UnixStream) {
    while stream.readable().await.is_ok() {
        S::charge();
        match stream.try_read(&mut [0; 4096]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
            Ok(_) => tokio::task::yield_now().await,
        }
    }
}
