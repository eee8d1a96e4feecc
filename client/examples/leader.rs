//! Waits to become the leader, and leads until it is killed or the claim is lost. Run it twice.
//!
//!     cargo run --example leader

use presenced_client::{ClaimOptions, ClaimTarget, Client, Error, Wait};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if let Err(error) = lead().await {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

async fn lead() -> Result<(), Error> {
    let options = ClaimOptions { wait: Wait::Forever, ..ClaimOptions::default() };
    let claim = Client::new().claim(ClaimTarget::name("leader"), options).await?;
    if claim.last_holder().is_some_and(|last| last.may_have_left_work()) {
        println!("the last leader did not finish");
    }
    // Send the generation with each write, so that a store can refuse a deposed leader.
    println!("leading as generation {}", claim.generation());
    claim.lost().await;
    Err(Error::ClaimLost)
}
