"""From the user's trees and options to a checked plan for each leaf."""
