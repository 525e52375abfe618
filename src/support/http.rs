//! An HTTP server for probes and scrapes: GET and HEAD, one request for each connection.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::limits::{HTTP_CONNECTIONS_MAX, HTTP_HEAD_BYTES_MAX, HTTP_TIME_MAX};

const HEADERS_MAX: usize = 64;
const ACCEPT_RETRY_AFTER: Duration = Duration::from_millis(100);

/// A status such as `200 OK`, and a text.
pub struct HttpResponse(pub &'static str, pub String);

/// Answers each request with what `respond` gives for its path, for ever.
pub async fn serve(listener: TcpListener, respond: impl Fn(&str) -> HttpResponse + 'static) -> ! {
    let (respond, mut clients) = (Rc::new(respond), JoinSet::new());
    loop {
        // Those that have ended count until they are joined.
        if clients.len() == HTTP_CONNECTIONS_MAX {
            clients.join_next().await;
        }
        let respond = respond.clone();
        match listener.accept().await {
            Ok((client, _)) => drop(clients.spawn_local(async move { answer(client, &*respond).await })),
            Err(_) => sleep(ACCEPT_RETRY_AFTER).await,
        }
    }
}

async fn answer(mut client: TcpStream, respond: &impl Fn(&str) -> HttpResponse) -> io::Result<()> {
    let request = timeout(HTTP_TIME_MAX, read_request(&mut client)).await??;
    let HttpResponse(status, text) = match &request {
        Ok((method, path)) if method == "GET" || method == "HEAD" => respond(path.split('?').next().unwrap_or(path)),
        Ok(_) => HttpResponse("405 Method Not Allowed", "only GET and HEAD are served\n".into()),
        Err(cause) => HttpResponse("400 Bad Request", format!("{cause}\n")),
    };
    // The version is that of Prometheus's text format.
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
        text.len()
    );
    let body = if request.is_ok_and(|(method, _)| method == "HEAD") { "" } else { &text };
    timeout(HTTP_TIME_MAX, client.write_all((head + body).as_bytes())).await?
}

/// The method and the path, or what is wrong with the request.
async fn read_request(client: &mut TcpStream) -> io::Result<Result<(String, String), String>> {
    let (mut head, mut length) = (vec![0; HTTP_HEAD_BYTES_MAX], 0);
    while let count @ 1.. = client.read(&mut head[length..]).await? {
        length += count;
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut request = httparse::Request::new(&mut headers);
        match (request.parse(&head[..length]), request.method.zip(request.path)) {
            (Ok(httparse::Status::Complete(_)), Some((method, path))) => return Ok(Ok((method.into(), path.into()))),
            (Ok(_), _) if length < HTTP_HEAD_BYTES_MAX => {}
            (Ok(_), _) => return Ok(Err(format!("a request has at most {HTTP_HEAD_BYTES_MAX} bytes"))),
            (Err(error), _) => return Ok(Err(error.to_string())),
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

#[cfg(test)]
mod tests {
    use tokio::task::{LocalSet, spawn_local};

    use super::*;

    #[test]
    fn every_client_gets_an_answer_or_is_dropped() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        LocalSet::new().block_on(&runtime, async {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            spawn_local(serve(listener, |path| HttpResponse("200 OK", format!("<{path}>"))));
            let ask = async |request: &[u8]| {
                let (mut client, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
                client.write_all(request).await.unwrap();
                client.read_to_string(&mut answer).await.map(|_| answer).unwrap()
            };
            let mut silent = TcpStream::connect(address).await.unwrap();
            for _ in 0..2 * HTTP_CONNECTIONS_MAX {
                assert!(ask(b"GET /a?b=c HTTP/1.1\r\nHost: x\r\n\r\n").await.ends_with("\r\n\r\n</a>"));
            }
            let head = ask(b"HEAD /a HTTP/1.0\n\n").await;
            assert!(head.contains("Content-Length: 4\r\n") && head.ends_with("\r\n\r\n"));
            assert!(ask(b"POST / HTTP/1.1\r\n\r\n").await.starts_with("HTTP/1.1 405"));
            assert!(ask(b"\x16\x03\x01\xff").await.starts_with("HTTP/1.1 400"));
            assert!(ask(&[b'A'; HTTP_HEAD_BYTES_MAX]).await.ends_with("at most 8192 bytes\n"));
            tokio::time::pause();
            assert_eq!(silent.read(&mut [0]).await.unwrap(), 0);
        });
    }
}
