//! The metrics of the traffic between nodes. The pager, which is another process, counts most of
//! it.

use std::fmt::Write;
use std::sync::atomic::Ordering::SeqCst;

use super::Node;

impl Node {
    /// In the OpenMetrics text format, without the line that ends it.
    pub async fn metrics(&self) -> String {
        let cluster = &self.parts.cluster;
        let (traffic, mut text) =
            (cluster.pager.traffic().await.unwrap_or_default(), String::new());
        let mut counter = |name: &str, help: &str, values: &[(String, u64)]| {
            let _ = writeln!(text, "# HELP sandboxd_{name} {help}\n# TYPE sandboxd_{name} counter");
            for (labels, value) in values {
                let _ = writeln!(text, "sandboxd_{name}_total{labels} {value}");
            }
        };
        let fetched = ["node", "rdma", "bucket", "shared_pool", "shared_device"].map(|source| {
            let bytes = traffic.fetched_bytes.get(source).copied().unwrap_or(0);
            (format!("{{source=\"{source}\"}}"), bytes)
        });
        counter("fetched_bytes", "Of others' templates and snapshots.", &fetched);
        for (name, help, value) in [
            ("refetched_bytes", "Of those, what was here already.", traffic.refetched_bytes),
            ("bad_chunks", "Fetches that failed their check.", traffic.bad_chunks),
            ("served_bytes", "What other nodes have fetched.", self.served_bytes.load(SeqCst)),
            ("uploaded_bytes", "Sent to the bucket.", cluster.exchange.uploaded_bytes.load(SeqCst)),
        ] {
            counter(name, help, &[(String::new(), value)]);
        }
        let uploads = self.parts.replicator.awaiting_upload.load(SeqCst);
        for (name, help, value) in [
            ("has_lease", "With 0, its sandboxes are frozen.", self.members().has_lease().into()),
            ("awaiting_upload", "Snapshots and templates that the bucket lacks.", uploads),
            (
                "rdma_pinned_bytes",
                "What other nodes may read by RDMA.",
                cluster.exchange.pinned_bytes(),
            ),
        ] {
            let name = format!("sandboxd_{name}");
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} gauge\n{name} {value}");
        }
        text
    }
}
