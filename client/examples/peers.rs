//! Lists the sessions, and then prints each one that ends. It goes on across restarts of the monitor.
//!
//!     cargo run --example peers

use presenced_client::{
    Client, Cursor, Error,
    api::{Filter, text::Escaped},
};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let client = Client::new();
    loop {
        match list_and_follow(&client).await {
            // A new listing makes up for the events that were missed.
            Err(Error::EventsLost) | Ok(()) => {}
            Err(error) => {
                eprintln!("{error}");
                std::process::exit(1);
            }
        }
    }
}

async fn list_and_follow(client: &Client) -> Result<(), Error> {
    let listing = client.list(None, None).await?;
    for session in &listing.value.sessions {
        // An id comes from another program, so `Escaped` escapes its control characters.
        println!("{}/{} runs", session.view.registry, Escaped(&session.view.id));
    }
    let endings = Filter { r#type: Some("dead,withdrawn".to_owned()), ..Filter::default() };
    let mut events = client.follow(Some(Cursor::of(&listing)), endings).await?;
    loop {
        let about = events.next().await?.about.unwrap_or_default();
        println!("{}/{} has ended", about.registry, Escaped(&about.id.unwrap_or_default()));
    }
}
