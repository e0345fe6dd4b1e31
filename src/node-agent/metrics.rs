//! Prometheus' metrics. No label holds anything that a workload chooses.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use srt_protocol::events::Event;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

/// Past this many series, a new one counts under the namespace `_other`.
const MAX_SERIES: usize = 512;

#[derive(Default)]
pub struct Metrics(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    /// By their labels.
    refusals: BTreeMap<String, u64>,
    pods: usize,
    failures: u64,
}

impl Metrics {
    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note_round(&self, pods: usize, is_done: bool) {
        let mut counts = self.lock();
        counts.pods = pods;
        counts.failures += u64::from(!is_done);
    }

    pub fn note_refusal(&self, event: &Event, namespace: &str) {
        let labels = |namespace: &str| {
            format!(
                r#"namespace="{namespace}",operation="{}",mode="{}""#,
                event.operation,
                if event.audit { "audit" } else { "enforce" }
            )
        };
        let refusals = &mut self.lock().refusals;
        let is_plain = namespace.len() < 64
            && namespace
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let fits =
            is_plain && (refusals.len() < MAX_SERIES || refusals.contains_key(&labels(namespace)));
        let count = refusals
            .entry(labels(if fits { namespace } else { "_other" }))
            .or_default();
        *count = count.saturating_add(event.count);
    }

    fn text(&self) -> String {
        let counts = self.lock();
        let mut text = format!(
            "# TYPE srt_pods gauge\nsrt_pods {}\n# TYPE srt_api_failures_total counter\nsrt_api_failures_total {}\n# TYPE srt_refusals_total counter\n",
            counts.pods, counts.failures
        );
        counts.refusals.iter().for_each(|(labels, count)| {
            _ = writeln!(text, "srt_refusals_total{{{labels}}} {count}")
        });
        text
    }
}

/// Any request gets them.
pub async fn serve(address: SocketAddr, metrics: &Arc<Metrics>) -> Result<()> {
    let listener = match TcpListener::bind(address).await {
        Err(_) if address.ip().is_unspecified() => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await?
        }
        bound => bound?,
    };
    loop {
        let Ok((mut socket, _)) = listener.accept().await else {
            continue;
        };
        let metrics = Arc::clone(metrics);
        tokio::spawn(tokio::time::timeout(Duration::from_secs(5), async move {
            let _ = socket.read(&mut [0; 4096]).await?;
            let text = metrics.text();
            socket.write_all(format!("HTTP/1.1 200 OK\r\ncontent-type: text/plain; version=0.0.4\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}", text.len()).as_bytes()).await
        }));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_series_are_bounded_and_nothing_goes_uncounted() {
        let (metrics, event) = (
            super::Metrics::default(),
            super::Event::new(srt_protocol::events::AuditRecord::refused_write("/a")),
        );
        (0..2000).for_each(|number| metrics.note_refusal(&event, &format!("n{number}")));
        metrics.note_refusal(&event, "\"}\n");
        let counts = metrics.lock();
        assert_eq!(
            (counts.refusals.len(), counts.refusals.values().sum()),
            (super::MAX_SERIES + 1, 2001_u64)
        );
    }
}
