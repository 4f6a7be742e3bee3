//! Refusals and notices whose advice works when it is followed.
